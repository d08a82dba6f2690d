#include "checkpoint/manager/final_save.h"

#include <c10/util/ScopeExit.h>

#include "support/report.h"

namespace dlrt {

FinalSave::FinalSave(RunResources& shared, const RunClaim& claim, AsyncCheckpointer& checkpointer,
                     Shutdown& shutdown, const WeightGuard& weights, const ResumePoints& points,
                     StepCounter& steps, StepSaver& saver)
    : state_(shared.state),
      ranks_(shared.ranks),
      claim_(claim),
      checkpointer_(checkpointer),
      shutdown_(shutdown),
      weights_(weights),
      points_(points),
      steps_(steps),
      saver_(saver) {}

std::shared_ptr<PendingSave> FinalSave::save(bool prunes) {
  checkpointer_.drain();
  saver_.throw_failure();
  shutdown_.stop_if_halted();
  if (checkpointer_.dropped_last()) steps_.note_lost_save();
  const bool is_wanted = steps_.needs_final_save() || points_.wants_save();
  const std::string replaced =
      claim_.claimed() && (is_wanted || ranks_.several()) ? weights_.replaced() : "";
  const auto report = [&] {
    return packed(is_wanted, replaced.empty() || weights_.can_put_back() ? "" : replaced);
  };
  const auto conclude = [](const std::vector<std::string>& reports) {
    Fields worst{"false", ""};
    for (const std::string& each : reports) {
      const Fields fields = unpack(each);
      worst = {std::max(worst[0], fields.at(0)), std::max(worst[1], fields.at(1))};
    }
    return pack(worst);
  };
  const Fields verdict = unpack(shutdown_.combine("the end of the run", report, conclude));
  const std::string& lost = verdict.at(1);
  if (verdict.at(0) == "false" || (!lost.empty() && steps_.is_saved())) return nullptr;
  if (!lost.empty()) {
    fail<CheckpointError>(
        "step {} was not saved, because other weights were copied into \"{}\" after it. A job that "
        "resumes will train those steps again. Call save() before copying weights, or load them "
        "with load_state_dict().",
        steps_.current(), lost);
  }
  const auto set_ending = [&](bool is_ending) {
    for (const auto& [name, object] : state_) object->set_ending(is_ending);
  };
  set_ending(points_.sees_updates() && points_.uncounted_updates() == 0);
  const auto reset = c10::make_scope_exit([&] { set_ending(false); });
  std::shared_ptr<PendingSave> pending;
  const auto work = [&] { pending = saver_.save({.note = {}, .prunes = prunes}); };
  replaced.empty() ? work() : weights_.with_noted_weights(work);
  return pending;
}

}  // namespace dlrt
