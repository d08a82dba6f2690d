#include "checkpoint/run/deadline_estimator.h"

#include "support/report.h"

namespace dlrt {

double DeadlineEstimator::save_seconds() const {
  const std::scoped_lock lock(mutex_);
  return save_.seconds;
}

double DeadlineEstimator::upload_seconds() const {
  const std::scoped_lock lock(mutex_);
  return upload_.seconds;
}

void DeadlineEstimator::note(Timing& which, const Timing& timing) {
  const std::scoped_lock lock(mutex_);
  which = timing;
  if (!notice_seconds_ || save_.seconds + upload_.seconds <= *notice_seconds_) return;
  const auto describe = [](const Timing& each) {
    const double megabytes = static_cast<double>(each.bytes) / 1e6;
    return fmt::format("{:.1f} s ({:.0f} MB at {:.0f} MB/s)", each.seconds, megabytes,
                       megabytes / each.seconds);
  };
  warn(
      "a final save would not finish within the {:g} s of a preemption notice: the last save took "
      "{}{}. {} Until then, save often, because a preemption may lose every step after the last "
      "completed save.",
      *notice_seconds_, describe(save_),
      upload_.seconds > 0 ? ", and its upload " + describe(upload_) : "",
      save_.seconds >= upload_.seconds
          ? "Save to a faster disk, such as the instance store with a mirror=, or raise the "
            "volume's throughput."
          : "Use a mirror in this region, or an instance with a faster network.");
  notice_seconds_.reset();
}

}  // namespace dlrt
