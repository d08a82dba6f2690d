#pragma once

#include <deque>

#include "checkpoint/manager/preemption.h"
#include "support/heartbeat.h"

namespace dlrt {

/// The script's own long work between steps: `evaluating()` and the callbacks of `every`. It saves
/// first, puts the random state back afterwards, and stops in the middle if a notice requires.
class Evaluation {
 public:
  using Callback = std::function<void(const std::shared_ptr<PendingSave>&)>;

  Evaluation(RunResources& shared, const RunClaim& claim, const AsyncCheckpointer& checkpointer,
             Shutdown& shutdown, ResumePoints& points, LastRestore& last_restore,
             const StepCounter& steps, StepSaver& saver, Preemption& preemption);

  bool is_active() const { return active_.has_value(); }
  std::shared_ptr<PendingSave> begin();
  void end(bool finished);
  void poll();
  /// For an evaluation that begins, or for a `save` inside one.
  std::shared_ptr<PendingSave> save();

  void every(int64_t steps, Callback callback);
  void clear_callbacks() { callbacks_.clear(); }
  /// Their indices.
  std::vector<int64_t> callbacks_due(int64_t step) const;
  void run_callbacks(const std::shared_ptr<PendingSave>& pending, const ResumeNote& note);
  /// Runs those that the last job was interrupted in, once the script has registered them all.
  void resume_callbacks();
  /// Whether the next step has callbacks, and would be no resume point if they were interrupted.
  bool needs_save_before_callbacks();

 private:
  using Clock = std::chrono::steady_clock;
  struct Active {
    Value random;  ///< To put back.
    Clock::time_point began = Clock::now();
    std::deque<Marker> polled;  ///< The device's work at the last polls.
    std::unique_ptr<heartbeat::LongWork> long_work = std::make_unique<heartbeat::LongWork>();
  };

  void enter();
  void tell_objects(bool is_evaluating) const;
  void keep_pace_with_device(std::deque<Marker>& polled);
  bool may_finish(const Active& active) const;

  const State& state_;
  RunObserver& observer_;
  RankGroup& ranks_;
  RandomState& random_;
  const RunClaim& claim_;
  const AsyncCheckpointer& checkpointer_;
  Shutdown& shutdown_;
  ResumePoints& points_;
  LastRestore& last_restore_;
  const StepCounter& steps_;
  StepSaver& saver_;
  Preemption& preemption_;

  std::vector<std::pair<int64_t, Callback>> callbacks_;
  std::optional<Active> active_;
  std::optional<Clock::duration> last_duration_;
};

}  // namespace dlrt
