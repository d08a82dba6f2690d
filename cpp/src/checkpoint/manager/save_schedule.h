#pragma once

#include <chrono>

#include "dlrt/checkpoint.h"

namespace dlrt {

/// When the options ask for a periodic save.
class SaveSchedule {
 public:
  explicit SaveSchedule(const CheckpointOptions& options)
      : every_steps_(options.every_steps),
        keep_every_(options.retention.keep_every),
        every_seconds_(options.every_seconds) {}

  bool is_due_at(int64_t step) const {
    const auto is_multiple = [&](std::optional<int64_t> of) { return of && step % *of == 0; };
    return is_multiple(every_steps_) || is_multiple(keep_every_);
  }
  bool is_due_by_time() const {
    const std::chrono::duration<double> elapsed = Clock::now() - since_;
    return every_seconds_ && elapsed.count() >= *every_seconds_;
  }
  void restart_timer() { since_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  const std::optional<int64_t> every_steps_;
  const std::optional<int64_t> keep_every_;
  const std::optional<double> every_seconds_;
  Clock::time_point since_ = Clock::now();
};

}  // namespace dlrt
