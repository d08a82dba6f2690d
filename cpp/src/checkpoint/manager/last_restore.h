#pragma once

#include "checkpoint/manager/resume_points.h"

namespace dlrt {

/// What a restore leaves for the job's next step to act on. Until that step the restore changes
/// nothing in the run, since the script may only want to look at the checkpoint.
class LastRestore {
 public:
  LastRestore(RunResources& shared, RunClaim& claim, const ResumePoints& points);

  void note(const Restored& restored, const RestoreOptions& options, bool may_run_callbacks);
  /// The steps before a restore were saved in this checkpoint, in case it was only for a look.
  void note_save_before(const CheckpointId& id) { save_before_ = id; }
  /// The job may not train from here, for this reason.
  void forbid_training(std::string reason);
  /// The job takes a step from what it has restored.
  void commit();

  bool is_pending() const { return pending_.has_value(); }
  /// Whether it is pending, and was of the run's newest checkpoint.
  bool is_pending_resume() const { return pending_ && !pending_->is_rollback; }
  /// The restored checkpoint, if the script has done nothing since.
  std::optional<CheckpointId> unchanged_checkpoint() const;

  // These throw if training is forbidden.
  void check_step(bool is_explicit_save) const;
  void check_update() const;
  void check_evaluation() const;

  /// The checkpoint and its note, once the script has registered all the callbacks of `every` that
  /// were interrupted there. It gives them only once.
  std::optional<std::pair<CheckpointId, ResumeNote>> take_callbacks(size_t registered);

 private:
  struct Pending {
    std::optional<CheckpointId> id;
    ResumeNote note;
    bool is_rollback = false;
    std::optional<int64_t> asked_step;  ///< The step or `best_step` that the job was started with.
    std::string refusal;                ///< Why the job may not train from there.
  };

  const RankGroup& ranks_;
  RandomState& random_;
  Committer& committer_;
  RunClaim& claim_;
  const ResumePoints& points_;

  std::optional<Pending> pending_;
  std::optional<CheckpointId> save_before_;
};

}  // namespace dlrt
