#include "checkpoint/manager/last_restore.h"

#include "support/report.h"

namespace dlrt {

LastRestore::LastRestore(RunResources& shared, RunClaim& claim, const ResumePoints& points)
    : ranks_(shared.ranks),
      random_(shared.random),
      committer_(shared.committer),
      claim_(claim),
      points_(points) {}

void LastRestore::note(const Restored& restored, const RestoreOptions& options,
                       bool may_run_callbacks) {
  const CheckpointFinder::Found& found = restored.found;
  pending_ = Pending{.id = found.id, .note = found.note, .is_rollback = found.is_rollback};
  if (options.best || !restored.is_whole || !may_run_callbacks) pending_->note.due.clear();
  if (!found.is_explicit || !restored.is_whole || claim_.claimed()) return;
  pending_->asked_step = options.step.value_or(best_step);
  if (found.is_rollback && found.was_rolled_back_so && !options.again) {
    forbid_training(fmt::format(
        "this run has been rolled back to {} before, and has trained further since. Call restore() "
        "with "
        "no step to resume it. To discard that training and roll back again, pass again=True.",
        options.best ? "its best step" : fmt::format("step {}", restored.step)));
  }
}

void LastRestore::forbid_training(std::string reason) {
  if (pending_) pending_->refusal = std::move(reason);
}

void LastRestore::commit() {
  if (pending_) {
    // A restore cannot tell this, since it may come before the script's first use of the device.
    if (random_.forget_unused_devices() && ranks_.leads()) {
      warn(
          "the restored checkpoint was saved on a GPU, and this job has used none, so the run may "
          "not be reproduced bit for bit.");
    }
    if (pending_->asked_step) claim_.note_rollback(*pending_->asked_step);
    pending_.reset();
  }
  // The run goes on from what was restored, and so not from there.
  if (save_before_) committer_.annotate(*save_before_, {ResumeNote::Status::Interim, 1});
  save_before_.reset();
}

std::optional<CheckpointId> LastRestore::unchanged_checkpoint() const {
  if (!pending_) return std::nullopt;
  const bool is_unchanged = pending_->is_rollback ? !points_.has_moved() : points_.is_at_start();
  return is_unchanged ? pending_->id : std::nullopt;
}

void LastRestore::check_step(bool is_explicit_save) const {
  // A save before any training is how a script takes over a checkpoint that is not dlrt's.
  if (pending_ && !pending_->refusal.empty() && (pending_->id || !is_explicit_save))
    throw CheckpointError(pending_->refusal);
}

void LastRestore::check_update() const {
  // Loading a checkpoint of DCP's takes one update, which makes the optimizer's state.
  if (pending_ && !pending_->refusal.empty() && (pending_->id || points_.has_moved()))
    throw CheckpointError(pending_->refusal);
}

void LastRestore::check_evaluation() const {
  if (pending_ && !pending_->refusal.empty() && !(pending_->id && points_.is_at_start()))
    throw CheckpointError(pending_->refusal);
}

std::optional<std::pair<CheckpointId, ResumeNote>> LastRestore::take_callbacks(size_t registered) {
  if (!pending_ || !pending_->id || pending_->note.due.empty() || !points_.is_at_start() ||
      std::cmp_greater_equal(std::ranges::max(pending_->note.due), registered)) {
    return std::nullopt;
  }
  std::pair result(*pending_->id, pending_->note);
  pending_->note.due.clear();
  return result;
}

}  // namespace dlrt
