#include "checkpoint/manager/preemption.h"

#include "support/report.h"

namespace dlrt {

Preemption::Preemption(RunResources& shared, Shutdown& shutdown, ResumePoints& points,
                       const StepCounter& steps, StepSaver& saver)
    : watcher_(shared.watcher),
      observer_(*shared.observer),
      ranks_(shared.ranks),
      committer_(shared.committer),
      shutdown_(shutdown),
      points_(points),
      steps_(steps),
      saver_(saver) {}

Action Preemption::agreed_action() {
  Action wanted = watcher_ ? watcher_->check_alone() : Action::Continue;
  if (wanted == Action::Continue && saver_.wants_save()) wanted = Action::Save;
  if (wanted == Action::Stop && points_.is_unsure()) wanted = Action::Continue;
  const Action action = ranks_.step(wanted);
  shutdown_.stop_if_halted();
  return action;
}

void Preemption::announce() {
  if (stop_ != Stop::None) return;
  stop_ = Stop::Announced;
  observer_.noticed();
  committer_.hurry();
  if (!ranks_.leads()) return;
  log_info("stopping after step {}, on {}", steps_.current(),
           watcher_ ? watcher_->stop_reason() : "another rank's preemption notice");
}

void Preemption::stop_after_step(bool expects_more) {
  if (stop_ == Stop::Postponed || !saver_.as_on_rank_0("the stop", expects_more)) stop();
  stop_ = Stop::Postponed;
}

void Preemption::stop_before_evaluation() {
  if (!saver_.as_on_rank_0("the stop", points_.gains_by_going_on())) stop();
  stop_ = Stop::Postponed;
}

void Preemption::stop_if_postponed() {
  if (stop_ != Stop::Postponed) return;
  stop_ = Stop::Announced;
  if (!saver_.as_on_rank_0("the stop", points_.wants_save())) stop();
}

void Preemption::stop() {
  stop_ = Stop::Announced;
  points_.rely_on_step(ResumePoints::Reliance::Stop);
  saver_.wait_for_disk();
  shutdown_.stop(steps_.current());
}

}  // namespace dlrt
