#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

namespace dlrt {

/// The ranks with the least of `positions`, or none if all are level.
std::vector<int> ranks_behind(std::span<const int64_t> positions);

/// Finds a rank that is steadily slower than the rest. Pure.
///
/// Ranks that synchronize all take their steps at the slowest one's rate, so rates tell nothing.
/// But at a random moment, the slow rank is the one that has yet to start a collective which the
/// others have started, and the share of such moments is the share of the time that they wait.
class StragglerFinder {
 public:
  struct Straggler {
    int rank;
    double share;  ///< Of the time for which it was behind, beyond that of the median rank.
  };

  explicit StragglerFinder(int ranks) : times_behind_(ranks) {}

  /// Takes all ranks' positions at one moment of `step`. Gives each straggler once.
  std::vector<Straggler> add(std::span<const int64_t> positions, int64_t step);

 private:
  std::vector<Straggler> end_window();

  std::vector<int> times_behind_;
  int moments_ = 0;
  int window_ = 100;  ///< It grows, so a large lag shows soon and a small one in the end.
  int64_t first_step_ = 0;
  std::set<int> suspects_;  ///< Of the last window.
  std::set<int> named_;
};

}  // namespace dlrt
