#include "checkpoint/conductor.h"

#include "checkpoint/restore.h"
#include "support/drill_link.h"
#include "support/report.h"

namespace dlrt {

Conductor::Conductor(const Path& directory, const State& state, const CheckpointOptions& options)
    : saver(directory, state, options),
      options_(options),
      // With no step interval of its own, a run saves the steps that it was asked to keep.
      interval_(options.every_steps.value_or(options.retention.keep_every.value_or(0))) {}

int64_t Conductor::restore(const RestoreOptions& options) {
  drain();
  const Restored restored = restore_run(
      saver.run,
      {saver.state, saver.random, options_.retention.keep_best, saver.staging, saver.ranks},
      options);
  if (closed_) saver.staging.clear();
  saver.committer.set_parent(restored.id);
  current_step = restored.step;
  restored_ = true;
  unsaved_ = false;
  last_save_ = Clock::now();
  drill_link::starts_at(restored.step);
  return restored.step;
}

void Conductor::step() {
  if (evaluation_) fail<CheckpointError>("step() cannot be called inside evaluating()");
  begin_writing();
  const int64_t step = ++current_step;
  unsaved_ = true;
  weights_.note_step();
  saver.fence(false);
  drill_link::reached(step);

  const Action action = agreed_action();
  if (step == options_.max_steps) {
    save(false);
  } else if (action == Action::Stop) {
    save(false);
    stop();
  } else if (interval_ != 0 && step % interval_ == 0) {
    save(true);
  } else if (action == Action::Save) {
    save(true);
    // Chance put this save here, and chance must not decide what a run's last checkpoint holds.
    unsaved_ = true;
  }
}

Action Conductor::agreed_action() {
  Action wanted = options_.watcher ? options_.watcher->check_alone() : Action::Continue;
  if (wanted == Action::Continue && (saver.needs_retake() || clock_is_due())) wanted = Action::Save;
  const Action action = saver.ranks.step(wanted);
  stop_if_halted();
  return action;
}

/// On a disk slower than the interval, the clock waits for the disk rather than the run.
bool Conductor::clock_is_due() {
  const std::chrono::duration<double> elapsed = Clock::now() - last_save_;
  return options_.every_seconds && elapsed.count() >= *options_.every_seconds &&
         saver.ranks.leads() && saver.committer.idle();
}

std::shared_ptr<Ticket> Conductor::save_now(std::optional<int64_t> step) {
  require(!step || (*step >= 0 && *step <= max_step), "a step must be from 0 to {}", max_step);
  begin_writing();
  if (step) {
    current_step = *step;
    drill_link::reached(*step);
  }
  return save(true);
}

void Conductor::fence() {
  weights_.note_update();
  saver.fence();
}

std::shared_ptr<Ticket> Conductor::begin_evaluating() {
  if (evaluation_) fail<CheckpointError>("evaluating() cannot be nested");
  begin_writing();
  const bool several = saver.ranks.several();
  const bool agreed_to_stop = several && agreed_action() == Action::Stop;
  set_evaluating(true);
  try {
    // No overlap: a retake would capture the middle of the evaluation.
    std::shared_ptr<Ticket> ticket = save(false);
    if (!done() && (several ? agreed_to_stop : stopping())) stop();
    evaluation_ = saver.random.state_dict();
    return ticket;
  } catch (...) {
    set_evaluating(false);
    throw;
  }
}

void Conductor::end_evaluating(bool finished) {
  if (!evaluation_) return;
  const Value random = *std::move(evaluation_);
  evaluation_.reset();
  set_evaluating(false);
  saver.random.load_state_dict(random);
  if (!saver.ranks.several()) return;
  // A rank that went on would wait in its next collective instead, where no halt could reach it.
  saver.ranks.regroup(finished);
  if (finished) stop_if_halted();
}

void Conductor::poll() {
  if (!evaluation_) {
    fail<CheckpointError>("poll() belongs inside evaluating(). While training, call step().");
  }
  throw_failure();
  stop_if_halted();
  if (stopping()) halt();
}

void Conductor::settle() {
  saver.fence();
  // One of several ranks cannot save alone, and asks the others at its next step.
  if (saver.needs_retake() && !saver.ranks.several()) save(false);
}

void Conductor::drain() {
  settle();
  saver.committer.drain();
  throw_failure();
}

void Conductor::wait() {
  drain();
  stop_if_halted();
  if (saver.ranks.several() && !preempted_ && saver.dropped_last()) {
    fail<CheckpointError>(
        "step {} was not saved: an optimizer's state changed meanwhile. Pass overlap=\"none\".",
        saved_step_);
  }
}

void Conductor::record(const Ticket& ticket, const Metrics& metrics) {
  settle();
  if (ticket.attempt().id.step != ticket.step) {
    warn("the metrics of step {} were dropped: that save was retaken later.", ticket.step);
    return;
  }
  saver.committer.record(ticket.attempt().id, metrics);
  if (closed_) saver.committer.drain();
  throw_failure();
}

void Conductor::throw_failure() {
  if (!saver.committer.has_failure()) return;
  unsaved_ = true;
  saver.committer.throw_failure();
}

void Conductor::save_at_end() {
  if (closed_ || preempted_) return;
  if (saver.ranks.several()) {
    drain();
    stop_if_halted();
    if (saver.dropped_last()) {
      unsaved_ = true;
      saved_step_ = -1;
    }
  }
  const std::string replaced = decide_at_end(
      [&] { return weights_.replaced() != nullptr ? *weights_.replaced() : ""; },
      [](const std::vector<std::string>& models) { return std::ranges::max(models); });
  if (!unsaved_) return;
  if (replaced.empty()) {
    throw_failure();
    save(false);
  } else if (saved_step_ != current_step) {
    warn(
        "step {} was not saved, because other weights were loaded into \"{}\" after it, and a "
        "resume from those would be wrong. Call save() before loading them.",
        current_step.load(), replaced);
  }
}

void Conductor::close(bool finished) {
  if (std::exchange(closed_, true)) return;
  // The watcher's handlers must outlast the wait, or a signal would cut the last save short.
  const std::shared_ptr<StopSignal> watcher = std::move(options_.watcher);
  // After an error, the objects may be in the middle of a step, which a retake must not save.
  saver.fence();
  if (finished) {
    wait();
  } else {
    saver.forget_retake();
    if (saver.ranks.several() && !preempted_) saver.committer.withdraw();
    drain();
  }
  saver.staging.clear();
  if (!finished || preempted_) return;
  // A job that was killed just after its last commit leaves the next one nothing to do but this.
  const auto is_owed = [&](const auto&) {
    return saver.claimed() || (restored_ && done() && saver.run.is_unfinished_at(current_step))
               ? "yes"
               : "";
  };
  if (decide_at_end([] { return ""; }, is_owed).empty()) return;
  saver.claim(current_step, true);
  announce_status("finished");
}

/// Another rank may still be evaluating, and may stop the run in place of coming here.
std::string Conductor::decide_at_end(const Ranks::Work& work, const Team::Combine& combine) {
  try {
    return saver.ranks.combine("the end of the run", work, combine);
  } catch (const Halted&) {
    throw_preempted();
  }
}

void Conductor::begin_writing() {
  if (closed_) fail<CheckpointError>("this CheckpointManager is closed, and can only restore");
  throw_failure();
  stop_if_halted();
  if (saver.claimed()) return;
  saver.claim(current_step, restored_);
  drill_link::starts_at(current_step);
  weights_.watch(saver.state);
}

std::shared_ptr<Ticket> Conductor::save(bool may_overlap) {
  std::shared_ptr<Ticket> ticket = saver.save(current_step, may_overlap);
  unsaved_ = false;
  saved_step_ = current_step;
  last_save_ = Clock::now();
  return ticket;
}

/// No rank goes on until it is written, since a launcher ends the others once one has left.
void Conductor::announce_status(const char* status) {
  saver.ranks.decide(fmt::format("the status \"{}\"", status), [&] {
    saver.committer.set_status(status, current_step);
    drain();
    return "";
  });
}

void Conductor::stop() {
  wait();
  drill_link::stopped();
  announce_status("preempted");
  throw_preempted();
}

void Conductor::halt() {
  wait();
  drill_link::stopped();
  if (saver.ranks.halt()) saver.committer.set_status("preempted", current_step);
  throw_preempted();
}

void Conductor::stop_if_halted() {
  if (saver.ranks.halted() && !(closed_ && preempted_)) throw_preempted();
}

void Conductor::throw_preempted() {
  drain();
  preempted_ = true;
  fail<Preempted>("stopped on a notice; step {} is saved in {}", saver.committer.committed_step(),
                  saver.run.path().string());
}

void Conductor::set_evaluating(bool evaluating) const {
  for (const auto& [name, object] : saver.state) object->set_evaluating(evaluating);
}

}  // namespace dlrt
