#include "distributed/stragglers.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dlrt {
namespace {

constexpr int longest_window = 3200;
constexpr int64_t least_steps_a_window = 5;
constexpr double least_notable_lag = 0.05;

}  // namespace

std::vector<int> ranks_behind(std::span<const int64_t> positions) {
  const auto [least, most] = std::ranges::minmax(positions);
  std::vector<int> ranks;
  for (int rank = 0; least < most && rank < std::ssize(positions); ++rank) {
    if (positions[rank] == least) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<StragglerFinder::Straggler> StragglerFinder::add(std::span<const int64_t> positions,
                                                             int64_t step) {
  if (moments_++ == 0) first_step_ = step;
  for (const int rank : ranks_behind(positions)) ++times_behind_[rank];
  if (moments_ < window_ || std::abs(step - first_step_) < least_steps_a_window) return {};
  return end_window();
}

std::vector<StragglerFinder::Straggler> StragglerFinder::end_window() {
  std::vector<int> sorted = times_behind_;
  std::ranges::sort(sorted);
  const int median = sorted[(sorted.size() - 1) / 2];
  const double noise = 1.5 / std::sqrt(moments_);  // Three standard errors of a share, or more.
  const std::set<int> before = std::exchange(suspects_, {});
  std::vector<Straggler> found;
  for (int rank = 0; rank < std::ssize(times_behind_); ++rank) {
    const double share =
        static_cast<double>(std::exchange(times_behind_[rank], 0) - median) / moments_;
    if (share < least_notable_lag + noise) continue;
    suspects_.insert(rank);
    if (before.contains(rank) && named_.insert(rank).second) found.push_back({rank, share});
  }
  moments_ = 0;
  window_ = std::min(2 * window_, longest_window);
  return found;
}

}  // namespace dlrt
