#include "checkpoint/manager/async_checkpointer.h"

#include "checkpoint/format/environment.h"
#include "support/report.h"

namespace dlrt {

void fail_as_torn(int64_t step) {
  fail<CheckpointError>(
      "step {} was not saved: the optimizer's state changed while it was being copied. Pass "
      "overlap=\"none\" to the CheckpointManager.",
      step);
}

AsyncCheckpointer::AsyncCheckpointer(RunResources& shared, RunClaim& claim, Overlap overlap)
    : state_(shared.state),
      ranks_(shared.ranks),
      random_(shared.random),
      start_(shared.start),
      directory_(shared.run.path()),
      staging_(shared.staging),
      committer_(shared.committer),
      claim_(claim),
      overlap_(overlap) {
  // Refuses what cannot be stored now, not at the first save.
  lay_out(state_, {}, {}, Overlap::None, ranks_.rank(), ranks_.size());
  pin_ahead();
}

/// Objects that may do work or raise in `state_dict`, such as loaders, are left out.
void AsyncCheckpointer::pin_ahead() {
  if (devices_in_use().empty()) return;
  State bulk = state_;
  std::erase_if(bulk,
                [](const auto& each) { return each.second->role() == Stateful::Role::Other; });
  prepare_staging(staging_, lay_out(bulk, {}, {}, Overlap::None, ranks_.rank(), ranks_.size()),
                  /*more_slabs=*/1);  // For the random state.
  staging_.pin_ahead();
}

void AsyncCheckpointer::note_update(bool is_captured) {
  if (updates_ != Updates::Captured)
    updates_ = is_captured ? Updates::Captured : Updates::Announced;
}

void AsyncCheckpointer::abandon_stuck_saves() {
  for (const std::weak_ptr<Snapshot>& each : std::exchange(unwritten_, {})) {
    if (const std::shared_ptr<Snapshot> snapshot = each.lock())
      abandon_if_stuck(*snapshot, staging_);
  }
}

bool AsyncCheckpointer::dropped_last() const {
  if (!latest_) return false;
  const std::shared_future<SaveOutcome> outcome = latest_->attempt().outcome;
  try {
    return outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
           outcome.get() != SaveOutcome::Committed;
  } catch (const CheckpointError&) {
    return false;
  }
}

std::shared_ptr<PendingSave> AsyncCheckpointer::finished_save(const CheckpointId& id) const {
  std::promise<SaveOutcome> committed;
  committed.set_value(SaveOutcome::Committed);
  auto pending = std::make_shared<PendingSave>();
  pending->directory = directory_;
  pending->step = id.step;
  pending->set_attempt({id, committed.get_future()});
  return pending;
}

std::shared_ptr<PendingSave> AsyncCheckpointer::save(int64_t step, const Plan& plan) {
  fence();
  const std::shared_ptr<PendingSave> torn = needs_retake() ? latest_ : nullptr;
  DeviceCopier* device_copier = may_copy_on_device(step) ? &device_copier_ : nullptr;
  overlapped_ =
      plan.may_overlap && overlap_ == Overlap::Optimizer && !committer_.has_seen_tearing();
  if (updates_ != Updates::Announced) overlapped_ = false;  // Guard: a replay may pass no fence.
  if (updates_ == Updates::Announced) updates_ = Updates::Unseen;
  Layout layout =
      lay_out(state_, plan.random ? *plan.random : random_.state_dict(), start_.records(),
              overlapped_ ? Overlap::Optimizer : Overlap::None, ranks_.rank(), ranks_.size());
  layout.manifest.step = step;
  layout.manifest.environment = current_environment(ranks_.size());
  copying_ = std::make_shared<Snapshot>(std::move(layout), staging_, device_copier);
  std::erase_if(unwritten_, [](const auto& each) { return each.expired(); });
  unwritten_.push_back(copying_);
  blocking_bytes_ = copying_->blocking_device_bytes();

  SaveRequest request = claim_.next_save(step, plan.habits);
  request.provenance.is_transient = plan.is_transient;
  request.note = plan.note;
  request.prunes = plan.prunes;
  request.is_provisional = plan.is_provisional;
  const Attempt attempt = committer_.save(std::move(request), copying_);
  latest_ = finished_save(attempt.id);
  latest_->set_attempt(attempt);
  if (torn) torn->set_attempt(attempt);
  copying_->copy();
  fence(false);
  return latest_;
}

/// torch frees none of its cache for the memory of a compiled graph, so a copy that it has cached
/// might be what that graph lacks. Before the first update, it is too early to tell.
bool AsyncCheckpointer::may_copy_on_device(int64_t step) const {
  const auto is_optimizer = [](const auto& each) {
    return each.second->role() == Stateful::Role::Optimizer;
  };
  const bool is_untrained =
      step == 0 && updates_ == Updates::Unseen && std::ranges::any_of(state_, is_optimizer);
  return overlap_ != Overlap::None && !is_untrained && !devices_in_use().empty() &&
         !frontend().compiles_graphs();
}

void AsyncCheckpointer::end_copy(bool wait) {
  if (wait || copying_->copied()) std::exchange(copying_, nullptr)->fence();
}

}  // namespace dlrt
