#include <chrono>
#include <set>

#include "checkpoint/restore.h"
#include "checkpoint/saver.h"
#include "checkpoint/weight_watch.h"
#include "dlrt/checkpoint.h"
#include "support/drill_link.h"
#include "support/report.h"

namespace dlrt {
namespace {

CheckpointOptions validated(const State& state, const CheckpointOptions& options) {
  std::set<std::string_view> names;
  for (const auto& [name, object] : state) {
    require(!name.empty() && object != nullptr, "each entry of state needs a name and an object");
    require(names.insert(name).second, "state names \"{}\" twice", name);
  }
  const auto at_least = [](std::string_view name, std::optional<int64_t> value, int64_t least) {
    if (value) require(*value >= least, "{} must be at least {}, not {}", name, least, *value);
  };
  at_least("every_steps", options.every_steps, 1);
  at_least("max_steps", options.max_steps, 0);
  at_least("keep_last", options.retention.keep_last, 1);
  at_least("keep_every", options.retention.keep_every, 1);
  at_least("staging_bytes", options.staging_bytes, block_bytes);
  if (const auto& best = options.retention.keep_best) at_least("keep_best's k", best->k, 1);
  if (const auto& seconds = options.every_seconds) {
    require(*seconds > 0, "every_seconds must be above 0, not {}", *seconds);
  }
  return options;
}

}  // namespace

/// Decides when to save and when to stop.
class CheckpointManager::Impl {
  using Clock = std::chrono::steady_clock;

 public:
  Impl(const Path& directory, const State& state, const CheckpointOptions& options)
      : saver(directory, state, validated(state, options)),
        options_(options),
        // With no step interval of its own, a run saves the steps that it was asked to keep.
        interval_(options.every_steps.value_or(options.retention.keep_every.value_or(0))) {}

  bool done() const { return options_.max_steps && current_step >= *options_.max_steps; }

  int64_t restore(const RestoreOptions& options) {
    wait();
    const Restored restored = restore_run(
        saver.run, {saver.state, saver.random, options_.retention.keep_best, saver.staging},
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

  void step() {
    if (evaluation_) fail<CheckpointError>("step() cannot be called inside evaluating()");
    begin_writing();
    const int64_t step = ++current_step;
    unsaved_ = true;
    weights_.note_step();
    saver.fence(false);
    drill_link::reached(step);

    const Action action = options_.watcher ? options_.watcher->check() : Action::Continue;
    if (step == options_.max_steps) {
      save(false);
    } else if (action == Action::Stop) {
      save(false);
      stop();
    } else if (interval_ != 0 && step % interval_ == 0) {
      save(true);
    } else if (action == Action::Save || saver.needs_retake() || clock_is_due()) {
      save(true);
      // Chance put this save here, and chance must not decide what a run's last checkpoint holds.
      unsaved_ = true;
    }
  }

  std::shared_ptr<Ticket> save_now(std::optional<int64_t> step) {
    require(!step || (*step >= 0 && *step <= max_step), "a step must be from 0 to {}", max_step);
    begin_writing();
    if (step) {
      current_step = *step;
      drill_link::reached(*step);
    }
    return save(true);
  }

  void fence() {
    weights_.note_update();
    saver.fence();
  }

  std::shared_ptr<Ticket> begin_evaluating() {
    if (evaluation_) fail<CheckpointError>("evaluating() cannot be nested");
    begin_writing();
    set_evaluating(true);
    try {
      // No overlap: a retake would capture the middle of the evaluation.
      std::shared_ptr<Ticket> ticket = save(false);
      if (!done() && stopping()) stop();
      evaluation_ = saver.random.state_dict();
      return ticket;
    } catch (...) {
      set_evaluating(false);
      throw;
    }
  }

  void end_evaluating() {
    if (!evaluation_) return;
    const Value random = *std::move(evaluation_);
    evaluation_.reset();
    set_evaluating(false);
    saver.random.load_state_dict(random);
  }

  void poll() {
    if (!evaluation_) {
      fail<CheckpointError>("poll() belongs inside evaluating(). While training, call step().");
    }
    throw_failure();
    if (stopping()) stop();
  }

  /// Leaves no save that is still copying or needs retaking.
  void settle() {
    saver.fence();
    if (saver.needs_retake()) save(false);
  }

  void wait() {
    settle();
    saver.committer.drain();
    throw_failure();
  }

  void record(const Ticket& ticket, const Metrics& metrics) {
    settle();
    if (ticket.attempt().id.step != ticket.step) {
      warn("the metrics of step {} were dropped: that save was retaken later.", ticket.step);
      return;
    }
    saver.committer.record(ticket.attempt().id, metrics);
    if (closed_) saver.committer.drain();
    throw_failure();
  }

  void throw_failure() {
    if (!saver.committer.has_failure()) return;
    unsaved_ = true;
    saver.committer.throw_failure();
  }

  void save_at_end() {
    if (closed_ || preempted_ || !unsaved_) return;
    if (const std::string* model = weights_.replaced()) {
      if (saved_step_ == current_step) return;
      warn(
          "step {} was not saved, because other weights were loaded into \"{}\" after it, and a "
          "resume from those would be wrong. Call save() before loading them.",
          current_step.load(), *model);
      return;
    }
    throw_failure();
    save(false);
  }

  void close(bool finished) {
    if (std::exchange(closed_, true)) return;
    // The watcher's handlers must outlast the wait, or a signal would cut the last save short.
    const std::shared_ptr<StopSignal> watcher = std::move(options_.watcher);
    // After an error, the objects may be in the middle of a step, which a retake must not save.
    saver.fence();
    if (!finished) saver.forget_retake();
    wait();
    saver.staging.clear();
    if (!finished || preempted_) return;
    // A job that was killed just after its last commit leaves the next one nothing to do but this.
    if (!saver.claimed() && restored_ && done() && saver.run.is_unfinished_at(current_step)) {
      saver.claim(current_step);
    }
    if (!saver.claimed()) return;
    saver.committer.set_status("finished", current_step);
    wait();
  }

  std::recursive_mutex mutex;
  std::atomic<int64_t> current_step = 0;
  Saver saver;

 private:
  void begin_writing() {
    if (closed_) fail<CheckpointError>("this CheckpointManager is closed, and can only restore");
    throw_failure();
    if (saver.claimed()) return;
    if (!restored_ && !saver.run.list().empty()) {
      fail<CheckpointError>(
          "{} already holds checkpoints. Call restore() to go on from them, or choose another "
          "directory to start afresh.",
          saver.run.path().string());
    }
    drill_link::starts_at(current_step);
    saver.claim(current_step);
    weights_.watch(saver.state);
  }

  std::shared_ptr<Ticket> save(bool may_overlap) {
    std::shared_ptr<Ticket> ticket = saver.save(current_step, may_overlap);
    unsaved_ = false;
    saved_step_ = current_step;
    last_save_ = Clock::now();
    return ticket;
  }

  /// On a disk slower than the interval, the clock waits for the disk rather than the run.
  bool clock_is_due() {
    const std::chrono::duration<double> elapsed = Clock::now() - last_save_;
    return options_.every_seconds && elapsed.count() >= *options_.every_seconds &&
           saver.committer.idle();
  }

  bool stopping() const { return options_.watcher && options_.watcher->stopping(); }

  [[noreturn]] void stop() {
    wait();
    drill_link::stopped();
    saver.committer.set_status("preempted", current_step);
    wait();
    preempted_ = true;
    fail<Preempted>("stopped on a notice; step {} is saved in {}", current_step.load(),
                    saver.run.path().string());
  }

  void set_evaluating(bool evaluating) const {
    for (const auto& [name, object] : saver.state) object->set_evaluating(evaluating);
  }

  CheckpointOptions options_;
  int64_t interval_;
  WeightWatch weights_;
  Clock::time_point last_save_ = Clock::now();
  int64_t saved_step_ = -1;
  std::optional<Value> evaluation_;  ///< While evaluating, the random state to put back.
  bool restored_ = false;
  bool unsaved_ = false;
  bool preempted_ = false;
  bool closed_ = false;
};

CheckpointManager::CheckpointManager(const std::filesystem::path& directory, const State& state,
                                     const CheckpointOptions& options)
    : impl_(std::make_shared<Impl>(directory, state, options)) {}

CheckpointManager::~CheckpointManager() {
  try {
    close(false);
  } catch (const std::exception& error) {
    send_warning(error.what());
  }
}

int64_t CheckpointManager::restore(const RestoreOptions& options) {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->restore(options);
}

void CheckpointManager::step() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->step();
}

int64_t CheckpointManager::current_step() const {
  return impl_->current_step;
}

bool CheckpointManager::done() const {
  return impl_->done();
}

SaveHandle CheckpointManager::save(std::optional<int64_t> step) {
  const std::scoped_lock lock(impl_->mutex);
  return {impl_, impl_->save_now(step)};
}

void CheckpointManager::fence() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->fence();
}

SaveHandle CheckpointManager::begin_evaluating() {
  const std::scoped_lock lock(impl_->mutex);
  return {impl_, impl_->begin_evaluating()};
}

void CheckpointManager::end_evaluating() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->end_evaluating();
}

void CheckpointManager::poll() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->poll();
}

void CheckpointManager::wait() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->wait();
}

std::vector<int64_t> CheckpointManager::steps() const {
  return impl_->saver.run.steps();
}

void CheckpointManager::finish() {
  const std::scoped_lock lock(impl_->mutex);
  try {
    impl_->save_at_end();
  } catch (...) {
    impl_->close(false);
    throw;
  }
  impl_->close(true);
}

void CheckpointManager::close(bool finished) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->close(finished);
}

std::filesystem::path SaveHandle::path() const {
  return ticket_->directory / ticket_->attempt().id.name();
}

void SaveHandle::wait() const {
  const auto manager = manager_.lock();
  if (manager) {
    const std::scoped_lock lock(manager->mutex);
    manager->settle();
  }
  const Attempt attempt = ticket_->attempt();
  attempt.committed.wait();
  if (manager) {
    const std::scoped_lock lock(manager->mutex);
    manager->throw_failure();
  }
  if (!attempt.committed.get()) {
    fail<CheckpointError>("step {} was not saved: the optimizer's state changed meanwhile",
                          attempt.id.step);
  }
}

void SaveHandle::record(const Metrics& metrics) const {
  const auto manager = manager_.lock();
  if (!manager) fail<CheckpointError>("cannot record metrics: the CheckpointManager is gone");
  const std::scoped_lock lock(manager->mutex);
  manager->record(*ticket_, metrics);
}

}  // namespace dlrt
