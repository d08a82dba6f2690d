#pragma once

#include <map>
#include <optional>
#include <set>

#include "checkpoint/manager/async_checkpointer.h"
#include "checkpoint/restore/restore.h"
#include "checkpoint/state/script_state.h"
#include "checkpoint/state/weight_guard.h"

namespace dlrt {

/// Keeps each checkpoint a place where the script can start again.
///
/// A script resumes at the top of its loop, and dlrt cannot see where that is. It does see the next
/// update, and the end of a loader's epoch. So it follows the script from a save to the first of
/// those, and puts what changed on the way into the checkpoint's note. A job's first step shows
/// which changes belong to the top of the loop, since a job begins there. A save that an evaluation
/// follows is no resume point until then. For one thread at a time.
class ResumePoints {
 public:
  enum class Moment { Update, Step, EpochEnd, Finish };

  ResumePoints(RunResources& shared, WeightGuard& weights);

  /// A restore has loaded the state. It is given what the note has for it.
  void restart(const Restored& restored);
  void reach(Moment moment);
  /// An update has been captured in a graph, whose replays may give no word of themselves.
  void note_capture() { sees_updates_ = false; }
  void note_epoch(const void* loader, EpochEvent event);

  /// After `reach(Step)`: the note that a save there starts with.
  ResumeNote note_for_step() const;
  /// Follows the script from a step. `pending` is null if there was no save.
  void follow_step(std::shared_ptr<PendingSave> pending, const ResumeNote& note = {},
                   bool is_asked_for = false);

  /// Why the last step's save is taken as it is, before the script has shown what follows.
  enum class Reliance { Wait, Stop, Error };
  void rely_on_step(Reliance why);

  struct Evaluation {
    ResumeNote note;
    /// If a resume is to start from the end of the epoch, the random state there.
    std::optional<Value> random_at_epoch_end;
    bool is_before_step = false;
  };
  /// How to save for an evaluation that begins now. `follow_evaluation` must be given the result.
  Evaluation plan_evaluation();
  void follow_evaluation(std::shared_ptr<PendingSave> pending, const Evaluation& plan);
  /// For the save of a step that has `every` callbacks.
  void follow_callbacks(std::shared_ptr<PendingSave> pending, const ResumeNote& note);

  /// Around the script's own work in either. Leaving is told whether any rank's `left_out` holds.
  void enter_evaluation();
  void leave_evaluation(const std::function<bool(bool left_out)>& on_any_rank);

  /// Whether the script has done nothing since the restore that a resume would not do again.
  bool is_at_start() const { return !has_moved_ && !epoch_end_; }
  /// False for a trainer that resumes at the very place of each save.
  bool follows_script() const { return follows_script_; }
  bool has_moved() const { return has_moved_; }
  bool is_at_epoch_end() const { return epoch_end_.has_value(); }
  bool sees_updates() const { return sees_updates_; }
  int64_t uncounted_updates() const { return uncounted_updates_; }
  /// Whether as many updates have been made since the last step as that step had.
  bool has_uncounted_step() const {
    return uncounted_updates_ > 0 && uncounted_updates_ == updates_a_step_;
  }

  /// Whether the script may do more for this step after `step` has returned.
  bool expects_more(bool keeps_best) const;
  /// Whether an object needs one more step to know its state.
  bool is_unsure() const;
  /// Whether a stop now would lose steps that one at the next update might not.
  bool gains_by_going_on() const { return sees_updates_ && (is_pending() || wants_save_); }
  /// Whether a save has proved to be no resume point, and none has been made since.
  bool wants_save() const { return wants_save_; }
  const Habits& habits() const { return habits_; }

 private:
  /// A save that the script is being followed from.
  struct Open {
    enum class Kind {
      Step,
      Callbacks,
      Evaluation,
      EvaluationOfOtherWeights,  ///< The save is from before they were loaded.
    };

    Kind kind;
    std::shared_ptr<PendingSave> pending;
    ResumeNote note;
    ScriptState before;
    std::optional<BulkChecksum> bulk;
    bool is_asked_for = false;
    bool is_unsure = false;  ///< An object did not know its state yet.
    bool is_vouched_for = false;
    bool is_before_step = false;  ///< An evaluation between an update and its `step`.
    Edits evaluated;              ///< What evaluations have changed,
    bool has_left_out = false;    ///< and whether that was more than edits can say.
  };
  struct Picture {
    explicit Picture(const State& objects)
        : state(objects, ScriptState::Scope::All), bulk(objects) {}
    ScriptState state;
    BulkChecksum bulk;
  };
  /// Worked out when first asked for, since that waits for a device.
  struct LazyChanges {
    const ScriptState::Changes& get() const;

    ScriptState from;
    ScriptState to;
    bool has_peers = false;
    mutable std::optional<ScriptState::Changes> changes;
  };
  /// What the restored checkpoint's note still has for the script.
  struct Owed {
    ResumeNote note;
    ScriptState restored;
  };

  bool is_pending() const { return open_ && open_->pending && !open_->note.is_ready(); }
  /// Whether the script has yet to show if it steps a scheduler, say, after `step`.
  bool is_unproven() const { return sees_updates_ && !trailing_ && has_idle_object(); }
  /// One that the first step did not change, so something else does.
  bool has_idle_object() const { return first_step_ && first_step_->get().spares_some; }
  LazyChanges changes_since_start(const ScriptState& start) const;
  ScriptState::Changes changes_since(const ScriptState& before,
                                     ScriptState::Scope scope = ScriptState::Scope::Script) const;
  void pay(const Owed& owed) const;
  void settle(Open& open, Moment moment);
  void settle_at_finish(Open& open);
  bool kept_the_bulk(const Open& open, Moment moment) const;
  bool sort_into_note(Open& open, Moment moment, const ScriptState& now, Edits edits) const;
  void end_callbacks();
  void amend(Open& open, ResumeNote::Status status);
  void note_miss();

  const State& state_;
  const RankGroup& ranks_;
  const RandomState& random_;
  ScriptStart& start_;
  Committer& committer_;
  WeightGuard& weights_;
  const bool follows_script_;
  Habits habits_;
  std::optional<Open> open_;
  std::optional<Picture> at_entry_;  ///< Of an evaluation that `open_` is affected by.
  std::optional<std::pair<Picture, Value>> epoch_end_;  ///< With the random state.
  std::optional<Owed> owed_;
  std::optional<ScriptState> at_start_;            ///< Until the job's first step.
  std::optional<LazyChanges> leading_;             ///< What changes before the job's first update,
  std::optional<LazyChanges> first_step_;          ///< and by its first step.
  std::optional<std::set<std::string>> trailing_;  ///< The places that change after its first step.
  std::map<const void*, int64_t> running_epochs_;  ///< By loader, `moments_` when its loop began.
  int64_t moments_ = 0;                            ///< Updates and steps.
  int64_t uncounted_updates_ = 0;
  int64_t updates_a_step_ = 0;
  int misses_ = 0;  ///< Saves in a row that have proved to be no resume points.
  bool sees_updates_ = false;
  bool has_moved_ = false;
  bool has_stepped_ = false;
  bool has_resume_point_ = false;
  bool wants_save_ = false;
};

}  // namespace dlrt
