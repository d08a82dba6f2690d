#include "distributed/progress_exchange.h"

#include <algorithm>

#include "distributed/stragglers.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr const char* progress_channel = "progress";
constexpr int64_t rounds_until_silent = 3;

/// Used only under the job's lock.
class ProgressExchange {
 public:
  explicit ProgressExchange(const ControlPlane::Member& member)
      : is_hub_(member.rank == 0),
        // About half a second, and more where rank 0 would get over 64 messages a second.
        ticks_a_round_(std::max(10, member.size / 3)),
        ranks_(is_hub_ ? member.size : 0),
        stragglers_(static_cast<int>(ranks_.size())) {}

  heartbeat::JobProgress add(ControlPlane& job, const heartbeat::Sample& sample) {
    unsent_.push_back(
        packed(sample.tick, sample.position, sample.step, sample.beats, sample.is_in_long_work));
    if (std::ssize(unsent_) < ticks_a_round_) return known_;
    const Fields samples = std::exchange(unsent_, {});
    if (is_hub_) announce(job);
    // An answer that has stopped coming is not sent after, so nothing piles up.
    if (heard_in_round_ && ++round_ - *heard_in_round_ > rounds_until_silent) {
      known_ = {.beats = known_.beats, .behind = job.describe({0})};
    } else if (heard_in_round_) {
      job.to_hub(progress_channel, packed("samples", pack(samples)));
    }
    return known_;
  }

  void receive(const ControlPlane& job, int from, const Fields& fields) {
    if (fields.at(0) == "job") {
      known_ = {std::stoll(fields.at(1)), fields.at(2) == "true", fields.at(3)};
      heard_in_round_ = round_;
      return;
    }
    for (const std::string& text : unpack(fields.at(1))) {
      const Fields parts = unpack(text);
      const auto number = [&](size_t index) { return std::stoll(parts.at(index)); };
      const heartbeat::Sample sample{number(0), number(1), number(2), number(3),
                                     parts.at(4) == "true"};
      ranks_.at(from) = Rank{sample, round_};
      if (!sample.is_in_long_work) compare(job, from, sample);
    }
  }

 private:
  struct Rank {
    heartbeat::Sample latest;
    int64_t heard_in_round = 0;
  };

  void announce(ControlPlane& job) const {
    heartbeat::JobProgress all;
    std::vector<int64_t> positions;
    std::vector<int> silent;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const Rank& known = ranks_[rank];
      const bool is_silent = round_ - known.heard_in_round > rounds_until_silent;
      if (is_silent) silent.push_back(rank);
      positions.push_back(known.latest.position);
      all.beats += known.latest.beats;
      all.is_in_long_work = all.is_in_long_work || (known.latest.is_in_long_work && !is_silent);
    }
    const std::vector<int> behind = silent.empty() ? ranks_behind(positions) : silent;
    job.to_all(progress_channel, packed("job", all.beats, all.is_in_long_work,
                                        behind.empty() ? "" : job.describe(behind)));
  }

  void compare(const ControlPlane& job, int from, const heartbeat::Sample& sample) {
    moments_.erase(moments_.begin(),
                   moments_.lower_bound(sample.tick - rounds_until_silent * ticks_a_round_));
    std::map<int, int64_t>& moment = moments_[sample.tick];
    moment[from] = sample.position;
    if (moment.size() < ranks_.size()) return;
    std::vector<int64_t> positions;
    positions.reserve(moment.size());
    for (const auto& [rank, position] : moment) positions.push_back(position);
    moments_.erase(sample.tick);
    for (const auto [rank, share] : stragglers_.add(positions, sample.step)) {
      log_info(
          "{} is steadily slower than the other ranks, which wait for it {:.0f}% of the time. "
          "Check "
          "its GPU, its data, and any work that only it does.",
          job.describe({rank}), 100 * share);
    }
  }

  const bool is_hub_;
  const int64_t ticks_a_round_;
  Fields unsent_;
  int64_t round_ = 0;
  std::optional<int64_t> heard_in_round_;  ///< From rank 0.
  heartbeat::JobProgress known_;

  // Rank 0's own.
  std::vector<Rank> ranks_;
  std::map<int64_t, std::map<int, int64_t>> moments_;  ///< Positions, by tick and rank.
  StragglerFinder stragglers_;
};

}  // namespace

heartbeat::Exchange exchange_progress(const std::shared_ptr<ControlPlane>& job) {
  const auto exchange = std::make_shared<ProgressExchange>(job->member);
  const ControlPlane::Lock held = job->lock();
  job->listen(progress_channel, [exchange, owner = job.get()](int from, const Fields& fields) {
    exchange->receive(*owner, from, fields);
  });
  return [exchange, job](const heartbeat::Sample& sample) {
    const ControlPlane::Lock lock = job->lock();
    return exchange->add(*job, sample);
  };
}

}  // namespace dlrt
