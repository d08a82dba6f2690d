#include "checkpoint/manager/save_schedule.h"

#include <algorithm>

namespace dlrt {
namespace {

/// The share of the time that continuous saves may stall the loop for.
constexpr double stall_share = 0.01;
/// The share of the time that they may keep the disk or the network busy for, which the data need
/// too.
constexpr double transfer_share = 0.5;

}  // namespace

SaveSchedule::SaveSchedule(const CheckpointOptions& options, const DeadlineEstimator& estimator,
                           Clock::time_point now)
    : every_steps_(options.every_steps),
      keep_every_(options.retention.keep_every),
      every_seconds_(options.every_seconds),
      continuous_seconds_(options.continuous_seconds),
      estimator_(estimator),
      last_(now),
      last_regular_(now) {}

bool SaveSchedule::is_due_at(int64_t step) const {
  const auto is_multiple = [&](std::optional<int64_t> of) { return of && step % *of == 0; };
  return is_multiple(every_steps_) || is_multiple(keep_every_);
}

SaveSchedule::Due SaveSchedule::due_by_time(Clock::time_point now) const {
  if (!every_seconds_) return Due::No;
  if (Seconds(now - last_regular_).count() >= *every_seconds_) return Due::Regular;
  const double elapsed = Seconds(now - last_).count();
  if (!continuous_seconds_ ||
      elapsed < std::max(*continuous_seconds_, stall_.count() / stall_share))
    return Due::No;
  const double busy = estimator_.save_seconds() + estimator_.upload_seconds();
  return elapsed >= busy / transfer_share ? Due::Transient : Due::No;
}

void SaveSchedule::note_save(bool is_transient, Seconds stall, Clock::time_point now) {
  stall_ = stall;
  last_ = now;
  if (!is_transient) last_regular_ = now;
}

}  // namespace dlrt
