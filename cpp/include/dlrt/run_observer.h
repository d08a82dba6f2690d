#pragma once

#include <cstdint>
#include <optional>

#include "dlrt/retention.h"

namespace dlrt {

/// What a CheckpointManager tells a Meter, on its caller's thread.
class RunObserver {
 public:
  /// What the job is spending its time on.
  enum class Activity { Training, Restoring, Checkpointing, Evaluating };

  virtual ~RunObserver() = default;

  /// The job has switched to `activity`. Returns the previous activity.
  virtual Activity turn_to(Activity activity) { return activity; }

  /// This job has become the run's writer, and starts from `step`. `max_steps` is the step at which
  /// the run will end, if that is known.
  virtual void began(int64_t /*step*/, std::optional<int64_t> /*max_steps*/) {}
  /// The run has completed `step` steps.
  virtual void reached(int64_t /*step*/) {}
  /// A checkpoint is about to be saved.
  virtual void saving() {}
  /// `metrics` have been recorded for the checkpoint of `step`.
  virtual void recorded(int64_t /*step*/, const Metrics& /*metrics*/) {}
  /// The job is about to stop on a preemption notice or a signal.
  virtual void noticed() {}
  /// The job has ended. `finished` is false if it stopped early or failed.
  virtual void ended(bool /*finished*/) {}
};

}  // namespace dlrt
