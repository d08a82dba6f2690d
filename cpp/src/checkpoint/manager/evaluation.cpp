#include "checkpoint/manager/evaluation.h"

#include <c10/util/ScopeExit.h>

#include "support/report.h"

namespace dlrt {

Evaluation::Evaluation(RunResources& shared, const RunClaim& claim,
                       const AsyncCheckpointer& checkpointer, Shutdown& shutdown,
                       ResumePoints& points, LastRestore& last_restore, const StepCounter& steps,
                       StepSaver& saver, Preemption& preemption)
    : state_(shared.state),
      observer_(*shared.observer),
      ranks_(shared.ranks),
      random_(shared.random),
      claim_(claim),
      checkpointer_(checkpointer),
      shutdown_(shutdown),
      points_(points),
      last_restore_(last_restore),
      steps_(steps),
      saver_(saver),
      preemption_(preemption) {}

std::shared_ptr<PendingSave> Evaluation::begin() {
  if (active_)
    fail<CheckpointError>("evaluating() cannot be nested, or be used in a callback of every()");
  last_restore_.check_evaluation();
  // What was just restored needs no second copy, which would also move the resume point to it.
  // A trainer may have moved on with no update, by accumulating gradients.
  const std::optional<CheckpointId> restored =
      points_.follows_script() ? last_restore_.unchanged_checkpoint() : std::nullopt;
  if (!restored || claim_.claimed() || shutdown_.is_closed())
    saver_.begin_writing(/*has_work_to_lose=*/true);
  if (restored) saver_.hold_for_evaluation(*restored);
  const bool agreed_to_stop = ranks_.several() && preemption_.agreed_action() == Action::Stop;
  try {
    std::shared_ptr<PendingSave> pending =
        restored ? checkpointer_.finished_save(*restored) : save();
    if (!steps_.done() && (ranks_.several() ? agreed_to_stop : preemption_.has_notice())) {
      preemption_.announce();
      preemption_.stop_before_evaluation();
    }
    enter();
    return pending;
  } catch (...) {
    tell_objects(false);
    throw;
  }
}

std::shared_ptr<PendingSave> Evaluation::save() {
  const ResumePoints::Evaluation plan = points_.plan_evaluation();
  if (plan.random_at_epoch_end && !active_) tell_objects(true);
  std::optional<Value> random = plan.random_at_epoch_end;
  if (!random && active_) random = active_->random;
  // No overlap: a retake would capture the middle of the evaluation.
  std::shared_ptr<PendingSave> pending =
      saver_.save({.note = plan.note, .random = std::move(random)});
  points_.follow_evaluation(pending, plan);
  if (active_) points_.enter_evaluation();
  return pending;
}

void Evaluation::enter() {
  points_.enter_evaluation();
  tell_objects(true);
  active_ = Active{random_.state_dict()};
}

void Evaluation::end(bool finished) {
  if (!active_) return;
  const Active ended = *std::move(active_);
  active_.reset();
  tell_objects(false);
  random_.load_state_dict(ended.random);
  // A rank that went on would wait in its next collective instead, where no halt could reach it.
  ranks_.regroup(finished);
  // After a halt, an error is that of a collective whose peer has left.
  if (finished || (!shutdown_.is_preempted() && std::uncaught_exceptions() == 0))
    shutdown_.stop_if_halted();
  if (!finished) return;
  last_duration_ = Clock::now() - ended.began;
  points_.leave_evaluation(
      [&](bool left_out) { return saver_.on_any_rank("the end of an evaluation", left_out); });
}

void Evaluation::tell_objects(bool is_evaluating) const {
  for (const auto& [name, object] : state_) object->set_evaluating(is_evaluating);
}

void Evaluation::poll() {
  if (!active_) {
    fail<CheckpointError>(
        "poll() belongs inside evaluating() or a callback of every(). While training, call "
        "step().");
  }
  Active& active = *active_;
  saver_.throw_failure();
  if (ranks_.several()) keep_pace_with_device(active.polled);
  if (!ranks_.poll(preemption_.has_notice() && !may_finish(active))) return;
  preemption_.announce();
  saver_.wait_for_disk();
  shutdown_.halt(steps_.current());
}

/// A host that only queues collectives could run so far ahead of its peers that `RankGroup::poll`
/// took them to share none.
void Evaluation::keep_pace_with_device(std::deque<Marker>& polled) {
  polled.push_back(mark_current_streams());
  if (polled.size() <= most_polls_ahead) return;
  polled.front().wait([&] { return ranks_.halted(); });
  polled.pop_front();
}

/// Where a stop would lose steps, an evaluation that should end in good time goes on.
bool Evaluation::may_finish(const Active& active) const {
  const auto deadline = preemption_.deadline();
  if (!points_.gains_by_going_on() || !last_duration_ || !deadline) return false;
  const auto expected = active.began + 2 * *last_duration_ + std::chrono::seconds(1) - Clock::now();
  return expected.count() > 0 && 2 * expected < *deadline - std::chrono::system_clock::now();
}

void Evaluation::every(int64_t steps, Callback callback) {
  require(steps >= 1, "every() needs at least 1 step, not {}", steps);
  callbacks_.emplace_back(steps, std::move(callback));
  resume_callbacks();
}

std::vector<int64_t> Evaluation::callbacks_due(int64_t step) const {
  std::vector<int64_t> due;
  for (int64_t index = 0; index < std::ssize(callbacks_); ++index) {
    if (step % callbacks_[index].first == 0) due.push_back(index);
  }
  return due;
}

void Evaluation::run_callbacks(const std::shared_ptr<PendingSave>& pending,
                               const ResumeNote& note) {
  points_.follow_callbacks(pending, note);
  enter();
  const auto before = observer_.turn_to(RunObserver::Activity::Evaluating);
  const auto turn_back = c10::make_scope_exit([&] { observer_.turn_to(before); });
  try {
    for (const int64_t index : note.due) {
      const Callback callback = callbacks_.at(index).second;  // It may register another.
      callback(pending);
    }
  } catch (...) {
    end(false);
    throw;
  }
  end(true);
}

void Evaluation::resume_callbacks() {
  const auto interrupted = active_ ? std::nullopt : last_restore_.take_callbacks(callbacks_.size());
  if (!interrupted) return;
  saver_.begin_writing(/*has_work_to_lose=*/false);
  run_callbacks(checkpointer_.finished_save(interrupted->first), interrupted->second);
}

bool Evaluation::needs_save_before_callbacks() {
  return !callbacks_due(steps_.current() + 1).empty() &&
         saver_.as_on_rank_0("the step before every()", !points_.note_for_step().is_ready());
}

}  // namespace dlrt
