#include "checkpoint/manager/step_saver.h"

#include "checkpoint/format/file_names.h"
#include "support/drill_link.h"
#include "support/report.h"

namespace dlrt {

StepSaver::StepSaver(RunResources& shared, RunClaim& claim, AsyncCheckpointer& checkpointer,
                     Shutdown& shutdown, ResumePoints& points, const LastRestore& last_restore,
                     StepCounter& steps, SaveSchedule& schedule)
    : observer_(*shared.observer),
      ranks_(shared.ranks),
      run_(shared.run),
      mirror_(shared.mirror.get()),
      store_(shared.store),
      committer_(shared.committer),
      claim_(claim),
      checkpointer_(checkpointer),
      shutdown_(shutdown),
      points_(points),
      last_restore_(last_restore),
      steps_(steps),
      schedule_(schedule) {}

void StepSaver::begin_writing(bool has_work_to_lose) {
  if (shutdown_.is_closed())
    fail<CheckpointError>(
        "this CheckpointManager is closed, and can only restore. Make a new one to save.");
  training_thread_ = std::this_thread::get_id();
  throw_failure();
  if (mirror_ != nullptr) mirror_->check_claim();
  shutdown_.stop_if_halted();
  if (!claim_.claimed()) {
    claim_.claim(steps_.current(), has_work_to_lose);
    drill_link::starts_at(steps_.current());
  }
  // Not at the restore itself, which may be only to evaluate an earlier step.
  if (!std::exchange(is_observed_, true)) observer_.began(steps_.current(), steps_.max_steps());
}

void StepSaver::note_restore() {
  is_observed_ = false;
  schedule_.note_restore(SaveSchedule::Clock::now());
}

std::shared_ptr<PendingSave> StepSaver::save(AsyncCheckpointer::Plan plan) {
  observer_.saving();
  plan.habits = points_.habits();
  const auto began = SaveSchedule::Clock::now();
  last_save_ = checkpointer_.save(steps_.current(), plan);
  const auto now = SaveSchedule::Clock::now();
  // The host does not see a device wait for its copies, so those count at the speed of PCIe 3.
  constexpr double bus_bytes_a_second = 12e9;
  const SaveSchedule::Seconds on_device(static_cast<double>(checkpointer_.last_blocking_bytes()) /
                                        bus_bytes_a_second);
  schedule_.note_save(plan.is_transient, now - began + on_device, now);
  if (plan.note.status != ResumeNote::Status::Interim) steps_.note_save();
  return last_save_;
}

std::shared_ptr<PendingSave> StepSaver::save_step(bool may_overlap, bool is_explicit,
                                                  bool is_transient) {
  const ResumeNote note = points_.note_for_step();
  std::shared_ptr<PendingSave> pending = save({.note = note,
                                               .may_overlap = may_overlap,
                                               .is_provisional = points_.follows_script(),
                                               .is_transient = is_transient});
  points_.follow_step(pending, note, is_explicit);
  return pending;
}

bool StepSaver::wants_save() const {
  // On a disk slower than the interval, the timer waits for the disk, and the run does not.
  return checkpointer_.needs_retake() || points_.wants_save() ||
         (ranks_.leads() &&
          schedule_.due_by_time(SaveSchedule::Clock::now()) != SaveSchedule::Due::No &&
          committer_.idle());
}

bool StepSaver::wants_only_continuous_save() const {
  return !checkpointer_.needs_retake() && !points_.wants_save() &&
         schedule_.due_by_time(SaveSchedule::Clock::now()) == SaveSchedule::Due::Transient;
}

void StepSaver::rely_on(const PendingSave* pending) {
  checkpointer_.fence();
  if (shutdown_.is_closed() || (pending != nullptr && pending != last_save_.get())) return;
  points_.rely_on_step(ResumePoints::Reliance::Wait);
}

void StepSaver::retake_if_torn() {
  if (checkpointer_.needs_retake() && !ranks_.several()) save({.note = {}});
}

void StepSaver::drain() {
  checkpointer_.drain();
  retake_if_torn();
  committer_.drain();
  throw_failure();
}

void StepSaver::wait_for_disk() {
  drain();
  shutdown_.stop_if_halted();
  const std::optional<CheckpointId>& last = committer_.parent();
  if (claim_.claimed() && ranks_.leads() && last && !last_restore_.is_pending() &&
      !run_.holds(*last)) {
    run_.check_claim();
    fail<CheckpointError>("step {} has vanished from {}. Is its file system still mounted?",
                          last->step, run_.path().string());
  }
  if (ranks_.several() && !shutdown_.is_preempted() && checkpointer_.dropped_last())
    fail_as_torn(checkpointer_.last_step());
}

void StepSaver::check_outcome(const Attempt& attempt) {
  if (committer_.has_unwritten_notes()) committer_.drain();
  throw_failure();
  if (attempt.outcome.get() != SaveOutcome::Committed) shutdown_.stop_if_halted();
}

void StepSaver::throw_failure() {
  if (!committer_.has_failure()) return;
  steps_.note_lost_save();
  committer_.throw_failure();
}

void StepSaver::record(const PendingSave& pending, const Metrics& metrics) {
  const CheckpointId id = pending.attempt().id;
  if (id.step != pending.step) {
    warn("the metrics of step {} were dropped, because that save had to be retaken at step {}.",
         pending.step, id.step);
    return;
  }
  if (!claim_.claimed()) return record_without_claim(id, metrics);
  observer_.recorded(pending.step, metrics);
  committer_.record(id, metrics);
  if (shutdown_.is_closed()) committer_.drain();
  throw_failure();
  if (shutdown_.is_closed() && !shutdown_.is_preempted()) shutdown_.require_uploads();
}

void StepSaver::hold_for_evaluation(const CheckpointId& id) {
  if (!ranks_.leads() || claim_.claimed()) return;
  const auto here = open_store(run_.path(), run_.shared_disk());
  try {
    if (!load_manifest(run_.disk(), run_.path() / id.name()).provenance.is_transient) return;
    for (Store* place : {here.get(), store_}) {
      if (place != nullptr) place->put({{.key = evaluated_file.of(id), .text = "\n"}}, {});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `record` reports what it
                                     // cannot write.
  }
}

/// For a job that only evaluates, and so must not disturb one that trains.
void StepSaver::record_without_claim(const CheckpointId& id, Metrics metrics) {
  if (!ranks_.leads()) return;
  const std::string key = metrics_file.of(id);
  const auto here = open_store(run_.path(), run_.shared_disk());
  std::vector<Store*> places;
  try {
    for (Store* place : {here.get(), store_}) {
      if (place == nullptr || !list_store(*place).has(id)) continue;
      places.push_back(place);
      for (const auto& [name, text] : place->read({key}, {})) metrics.merge(decode_metrics(text));
    }
    for (Store* place : places) place->put({{.key = key, .text = encode_metrics(metrics)}}, {});
  } catch (const std::exception& error) {
    fail<CheckpointError>("cannot record the metrics of step {}: {}", id.step, error.what());
  }
  if (places.empty())
    warn("the metrics of step {} were dropped: its checkpoint is already pruned.", id.step);
  run_.forget(id);
}

bool StepSaver::as_on_rank_0(const char* purpose, bool answer) {
  return on_any_rank(purpose, answer && ranks_.leads());
}

bool StepSaver::on_any_rank(const char* purpose, bool answer) {
  if (!ranks_.several()) return answer;
  drain();
  const auto any = [](const std::vector<std::string>& all) { return std::ranges::max(all); };
  return !shutdown_.combine(purpose, [&] { return answer ? "yes" : ""; }, any).empty();
}

}  // namespace dlrt
