#pragma once

#include <chrono>

#include "checkpoint/run/deadline_estimator.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// When the options ask for a periodic save. It reads no clock of its own.
class SaveSchedule {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  enum class Due {
    No,
    Transient,  ///< A continuous save, which the next checkpoint replaces.
    Regular,
  };

  SaveSchedule(const CheckpointOptions& options, const DeadlineEstimator& estimator,
               Clock::time_point now);

  bool is_due_at(int64_t step) const;
  Due due_by_time(Clock::time_point now) const;

  void note_restore(Clock::time_point now) { last_ = last_regular_ = now; }
  /// `stall` is how long the loop stood still for it.
  void note_save(bool is_transient, Seconds stall, Clock::time_point now);
  /// The loop has waited for the last save's copies.
  void add_stall(Seconds stall) { stall_ += stall; }

 private:
  const std::optional<int64_t> every_steps_;
  const std::optional<int64_t> keep_every_;
  const std::optional<double> every_seconds_;
  const std::optional<double> continuous_seconds_;
  const DeadlineEstimator& estimator_;
  Clock::time_point last_;
  Clock::time_point last_regular_;
  Seconds stall_{};
};

}  // namespace dlrt
