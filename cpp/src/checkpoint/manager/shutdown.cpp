#include "checkpoint/manager/shutdown.h"

#include "support/drill_link.h"
#include "support/early_exit.h"
#include "support/elastic_agent.h"
#include "support/report.h"
#include "support/stop_mark.h"

namespace dlrt {

Shutdown::Shutdown(RunResources& shared, const RunClaim& claim, AsyncCheckpointer& checkpointer)
    : watcher_(shared.watcher),
      observer_(*shared.observer),
      ranks_(shared.ranks),
      run_(shared.run),
      mirror_(shared.mirror.get()),
      committer_(shared.committer),
      claim_(claim),
      checkpointer_(checkpointer) {}

void Shutdown::drain() {
  checkpointer_.drain();
  committer_.throw_failure();
}

std::optional<std::string> Shutdown::await_mirror(Mirror::Wait how) {
  if (mirror_ == nullptr || !claim_.claimed()) return std::nullopt;
  return mirror_->await(committer_.parent(), how, watcher_.get());
}

void Shutdown::require_mirrored(Mirror::Wait how) {
  const std::optional<std::string> lack = await_mirror(how);
  if (mirror_ != nullptr) mirror_->check_claim();
  if (lack)
    fail<CheckpointError>("{}\n  A job that restores from this disk tries the upload again.",
                          *lack);
}

void Shutdown::announce_status(const char* status, int64_t step) {
  if (!claim_.claimed()) return;
  const auto write = [&] {
    committer_.set_status(status, step);
    drain();
    return "";
  };
  ranks_.combine(
      fmt::format("the status \"{}\"", status),
      [&] { return claim_.keeps_another_disk() ? write() : ""; },
      [&](const auto&) { return write(); });
}

std::string Shutdown::combine(const std::string& purpose, const RankGroup::Work& work,
                              const ControlGroup::Combine& combine) {
  try {
    return ranks_.combine(purpose, work, combine);
  } catch (const Halted&) {
    throw_preempted();
  }
}

void Shutdown::await_mirror_at_notice() {
  if (std::exchange(awaited_at_notice_, true)) return;
  lack_ = await_mirror(Mirror::Wait::Notice);
  // Python shows no message for `Preempted`.
  if (lack_) warn("stopping on a notice, and {}", *lack_);
}

void Shutdown::stop(int64_t step) {
  await_mirror_at_notice();
  drill_link::stopped();
  announce_status("preempted", step);
  throw_preempted();
}

void Shutdown::halt(int64_t step) {
  await_mirror_at_notice();
  drill_link::stopped();
  if (ranks_.halt() && claim_.claimed()) committer_.set_status("preempted", step);
  throw_preempted();
}

void Shutdown::stop_if_halted() {
  if (ranks_.halted() && !(closed_ && preempted_)) throw_preempted();
}

void Shutdown::throw_preempted() {
  observer_.noticed();
  drain();
  const bool is_news = !std::exchange(preempted_, true);
  await_mirror_at_notice();
  if (mirror_ != nullptr) mirror_->stop();
  stop_mark::set();
  has_stopped_early = true;
  const CheckpointId last = committer_.parent().value_or(CheckpointId{});
  std::string message =
      lack_ ? fmt::format("stopped on a notice, and {}", *lack_)
            : fmt::format("stopped on a notice; step {} is saved in {}{}", last.step,
                          run_.path().string(),
                          mirror_ != nullptr ? " and in " + mirror_->location() : "");
  if (const auto note = ranks_.leads() ? run_.read_note(last) : nullptr;
      note && !note->is_ready()) {
    message +=
        ". The next job resumes from an earlier step, so that the interrupted evaluation runs "
        "again. Use checkpoints.every() to avoid repeating steps";
  }
  if (is_news && ranks_.leads()) send_log(message);
  elastic_agent::leave_if_noticed();
  throw Preempted(message);
}

}  // namespace dlrt
