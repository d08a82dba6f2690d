#include "checkpoint/manager/manager_impl.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint/state/validation.h"
#include "support/drill_link.h"
#include "support/heartbeat.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {

ManagerImpl::ManagerImpl(const Path& directory, const State& state,
                         const CheckpointOptions& options)
    : shared_(directory, state, options),
      steps_(options.max_steps),
      schedule_(options, shared_.estimator, SaveSchedule::Clock::now()),
      checkpointer_(shared_, claim_, options.overlap) {}

int64_t ManagerImpl::restore(const RestoreOptions& options) {
  if (claim_.claimed() && !shutdown_.is_closed() && !shutdown_.is_preempted() &&
      !points_.is_at_start()) {
    if (options.only || options.source) return load_only(options);
    points_.reach(Moment::Finish);
    if (options.step || options.best) save_before_restore();
  }
  prepare_to_read();
  const Restored restored = loader_.restore(options);
  if (shutdown_.is_closed()) {
    shared_.staging.clear();
    loader_.complete_local_copies();
  } else {
    weights_.note_restore();
    checkpointer_.pin_ahead();
  }
  last_restore_.note(restored, options, /*may_run_callbacks=*/!shutdown_.is_closed());
  if (!restored.found.id && !options.source && !has_restored_ && !claim_.claimed())
    last_restore_.forbid_training(loader_.check_fresh_start());
  has_restored_ = true;
  steps_.note_restore(restored.step, restored.found.is_rollback);
  divergence_.note_restore(restored);
  saver_.note_restore();
  drill_link::starts_at(restored.step);
  evaluation_.resume_callbacks();
  return restored.step;
}

/// Once the job has trained, a part of a checkpoint or another run does not move this one.
int64_t ManagerImpl::load_only(RestoreOptions options) {
  saver_.drain();
  if (!options.step && !options.best && !options.source) {
    const std::optional<CheckpointId>& newest = shared_.committer.parent();
    if (!newest) return 0;
    options.step = newest->step;
  }
  if (!evaluation_.is_active()) save_before_restore();
  prepare_to_read();
  return loader_.load_only(options);
}

/// Other weights may be wanted only for a last evaluation, so the trained ones are saved first.
void ManagerImpl::save_before_restore() {
  try {
    if (const auto pending = final_save_.save(/*prunes=*/false))
      last_restore_.note_save_before(pending->attempt().id);
  } catch (const CheckpointError&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // An object says that its state is spoiled, which this restore is to cure.
  }
}

void ManagerImpl::prepare_to_read() {
  saver_.drain();
  // Nodes that share no disk get each other's parts from the mirror.
  if (claim_.has_several_disks()) shutdown_.require_uploads();
  divergence_.update();
}

void ManagerImpl::begin_step(int64_t step, bool is_explicit_save) {
  require_no_capture(is_explicit_save ? "save()" : "step()");
  last_restore_.check_step(is_explicit_save);
  // An optimizer has no state before its first update, which may come after the first step.
  if (checked_with_updates_ != points_.sees_updates() && !shutdown_.is_closed()) {
    require_restorable(shared_.state);
    checkpointer_.pin_ahead();
  }
  checked_with_updates_ = points_.sees_updates();
  saver_.begin_writing(/*has_work_to_lose=*/is_explicit_save);
  last_restore_.commit();
  divergence_.note_step();
  if (!is_explicit_save || points_.sees_updates()) divergence_.check(/*checks_live_weights=*/true);
  if (!evaluation_.is_active() || (step != steps_.current() && !points_.is_at_epoch_end()))
    points_.reach(Moment::Step);
  steps_.move_to(step);
  weights_.note_step();
  reseed_rnn_dropout();
  if (!is_explicit_save) {
    for (const auto& [name, object] : shared_.state) object->note_step();
  }
  heartbeat::reached(step);
  drill_link::reached(step);
  observer().reached(step);
}

void ManagerImpl::step() {
  if (evaluation_.is_active())
    fail<CheckpointError>("step() cannot be called inside evaluating() or a callback of every()");
  const int64_t step = steps_.current() + 1;
  begin_step(step, /*is_explicit_save=*/false);
  steps_.note_step();
  checkpointer_.fence(false);

  const Action action = preemption_.agreed_action();
  const bool is_last = step == steps_.max_steps();
  const bool stops = action == Action::Stop && !is_last;
  if (stops) preemption_.announce();
  if (std::vector<int64_t> due = evaluation_.callbacks_due(step); !due.empty()) {
    ResumeNote note = points_.note_for_step();
    note.due = std::move(due);
    const std::shared_ptr<PendingSave> pending = saver_.save({.note = note});
    if (stops) preemption_.stop_after_step(/*expects_more=*/!note.is_ready());
    evaluation_.run_callbacks(pending, note);
  } else if (stops || is_last || schedule_.is_due_at(step)) {
    saver_.save_step(/*may_overlap=*/!stops && !is_last, /*is_explicit=*/false);
    if (stops) stop_after_step();
  } else if (action == Action::Save || evaluation_.needs_save_before_callbacks()) {
    saver_.save_step(
        /*may_overlap=*/true, /*is_explicit=*/false,
        /*is_transient=*/action == Action::Save && saver_.wants_only_continuous_save());
    // Chance put this save here, and chance must not decide what a run's last checkpoint holds.
    steps_.require_final_save();
  }
}

std::shared_ptr<PendingSave> ManagerImpl::save(std::optional<int64_t> step) {
  require(!step || (*step >= 0 && *step <= max_step), "a step must be from 0 to {}", max_step);
  begin_step(step.value_or(steps_.current()), /*is_explicit_save=*/true);
  if (evaluation_.is_active()) return evaluation_.save();
  // Where the script calls step() too, that is where it expects to be stopped.
  const bool may_stop = preemption_.is_watched() && !steps_.is_stepped() && !steps_.done() &&
                        !shutdown_.is_preempted();
  const bool stops = may_stop && preemption_.agreed_action() == Action::Stop;
  if (stops) preemption_.announce();
  std::shared_ptr<PendingSave> pending =
      saver_.save_step(/*may_overlap=*/!stops, /*is_explicit=*/true);
  if (stops) stop_after_step();
  return pending;
}

void ManagerImpl::stop_after_step() {
  preemption_.stop_after_step(points_.expects_more(shared_.retention.keep_best.has_value()));
}

void ManagerImpl::fence() {
  const auto began = SaveSchedule::Clock::now();
  checkpointer_.fence();
  schedule_.add_stall(SaveSchedule::Clock::now() - began);
  if (loader_.is_loading() || shutdown_.is_closed()) return;
  const bool is_captured = is_capturing();
  checkpointer_.note_update(is_captured);
  if (is_captured) return points_.note_capture();  // Guard: what follows may wait for the device.
  reseed_rnn_dropout();
  // In a loop with no step(), this is the first word that the optimizer has made its state.
  if (!steps_.is_stepped() && !claim_.claimed() && points_.uncounted_updates() == 1)
    checkpointer_.pin_ahead();
  last_restore_.check_update();
  // An evaluation may train a probe of its own, which is no step of the run.
  if (!evaluation_.is_active()) {
    points_.reach(Moment::Update);
    preemption_.stop_if_postponed();
  }
  weights_.note_update();
}

void ManagerImpl::keep_weights() {
  const bool is_saved = steps_.is_saved() && !points_.wants_save();
  if (steps_.needs_final_save() && !is_saved && !loader_.is_loading() && !shutdown_.is_closed())
    weights_.keep_all();
}

void ManagerImpl::note_epoch(const void* loader, EpochEvent event) {
  if (!shutdown_.is_closed() && !evaluation_.is_active()) points_.note_epoch(loader, event);
}

void ManagerImpl::wait() {
  if (!shutdown_.is_preempted()) saver_.rely_on(nullptr);
  saver_.wait_for_disk();
  if (shutdown_.is_preempted()) return;
  shutdown_.require_uploads();
  if (!claim_.claimed()) loader_.complete_local_copies();  // Training does not wait for that.
}

std::vector<int64_t> ManagerImpl::saved_steps() {
  RankGroup alone(nullptr);
  return steps_of(CheckpointFinder(shared_.run, shared_.store, alone).list());
}

void ManagerImpl::save_at_end() {
  evaluation_.end(true);
  // A loop that was left between its update and step() has still taken that step.
  if (steps_.is_stepped() && points_.has_uncounted_step() && !points_.is_at_epoch_end() &&
      !steps_.done()) {
    steps_.move_to(steps_.current() + 1);
    steps_.require_final_save();
  }
  points_.reach(Moment::Finish);
  final_save_.save(/*prunes=*/true);
}

void ManagerImpl::close(bool finished) {
  if (shutdown_.is_closed()) return;
  heartbeat::paused();
  // The watcher's handlers must outlast the wait, or a signal would cut the last save short.
  const auto release = c10::make_scope_exit([&] {
    if (shared_.mirror && !finished) shared_.mirror->stop();
    shared_.watcher.reset();
    shared_.keep_rule.revoke();
    evaluation_.clear_callbacks();
    weights_.clear();
  });
  try {
    try {
      if (finished && !shutdown_.is_preempted()) save_at_end();
    } catch (...) {
      end_.abort();
      throw;
    }
    finished ? end_.finish() : end_.abort();
    if (finished && !shutdown_.is_preempted()) loader_.complete_local_copies();
  } catch (...) {
    finished = false;
    observer().ended(false);
    throw;
  }
  observer().ended(finished);
  // The meter has only now written its last line.
  if (finished && shared_.ranks.leads() && !shutdown_.is_preempted() &&
      shared_.run.shows(meter_log_name)) {
    if (const auto lack = shutdown_.await_mirror(Mirror::Wait::Briefly)) send_warning(*lack);
  }
}

}  // namespace dlrt
