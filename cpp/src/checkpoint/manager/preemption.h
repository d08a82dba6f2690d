#pragma once

#include "checkpoint/manager/step_saver.h"

namespace dlrt {

/// Turns a notice on any rank into a stop at a step where all ranks can save.
class Preemption {
 public:
  Preemption(RunResources& shared, Shutdown& shutdown, ResumePoints& points,
             const StepCounter& steps, StepSaver& saver);

  bool is_watched() const { return watcher_ != nullptr; }
  /// Whether this rank's own watcher has had a notice, and by when it must have stopped.
  bool has_notice() const { return watcher_ && watcher_->stopping(); }
  std::optional<std::chrono::system_clock::time_point> deadline() const {
    return watcher_->stop_deadline();
  }

  /// What all ranks do at this step. They call it together.
  Action agreed_action();
  /// Logs the stop, and has the saves hurry.
  void announce();

  // Once the step is saved, these throw `Preempted`, or postpone that until the next update.

  /// `expects_more` says that the script may have more to do for this step.
  void stop_after_step(bool expects_more);
  /// Stopping now could lose steps. Going on may not, and at worst ends the same way.
  void stop_before_evaluation();
  void stop_if_postponed();

 private:
  [[noreturn]] void stop();

  const std::shared_ptr<StopSignal>& watcher_;
  RunObserver& observer_;
  RankGroup& ranks_;
  Committer& committer_;
  Shutdown& shutdown_;
  ResumePoints& points_;
  const StepCounter& steps_;
  StepSaver& saver_;

  enum class Stop { None, Announced, Postponed } stop_ = Stop::None;
};

}  // namespace dlrt
