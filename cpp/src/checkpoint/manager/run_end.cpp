#include "checkpoint/manager/run_end.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint/format/file_names.h"
#include "support/early_exit.h"
#include "support/report.h"

namespace dlrt {

RunEnd::RunEnd(RunResources& shared, RunClaim& claim, AsyncCheckpointer& checkpointer,
               Shutdown& shutdown, ResumePoints& points, const LastRestore& last_restore,
               const StepCounter& steps, StepSaver& saver, DivergenceCheck& divergence)
    : ranks_(shared.ranks),
      run_(shared.run),
      staging_(shared.staging),
      store_(shared.store),
      committer_(shared.committer),
      claim_(claim),
      checkpointer_(checkpointer),
      shutdown_(shutdown),
      points_(points),
      last_restore_(last_restore),
      steps_(steps),
      saver_(saver),
      divergence_(divergence) {}

void RunEnd::finish() {
  shutdown_.close();
  saver_.wait_for_disk();
  const auto free_staging =
      c10::make_scope_exit([&] { staging_.clear(); });  // An upload may read it.
  if (shutdown_.is_preempted()) return;
  const auto has_work = [&](const auto&) {
    return claim_.claimed() || was_left_unfinished() ? "yes" : "";
  };
  if (shutdown_.combine("the end of the run", [] { return ""; }, has_work).empty()) return;
  claim_.claim(steps_.current(), /*has_work_to_lose=*/false);
  if (store_ != nullptr) {
    ranks_.each_however_long("the last upload",
                             [&] { shutdown_.require_mirrored(Mirror::Wait::Pruning); });
  }
  committer_.prune();  // What was being uploaded or restored had to stay.
  saver_.drain();
  divergence_.update();
  divergence_.check(/*checks_live_weights=*/false);
  shutdown_.announce_status("finished", steps_.trained());
  if (!ranks_.leads()) return;
  const int64_t left = steps_.is_stepped() ? 0 : points_.uncounted_updates();
  log_info("finished at step {}{}", steps_.trained(),
           left > 0 ? fmt::format("; no save() followed the last {} update(s)", left) : "");
}

/// A job that was killed just after its last commit leaves the next one nothing to do but finish.
bool RunEnd::was_left_unfinished() const {
  const std::optional<CheckpointId>& restored = committer_.parent();
  if (!restored || !last_restore_.is_pending_resume() || !steps_.done()) return false;
  if (run_.status_field("status") != "finished" && run_.shows(status_name)) return true;
  return store_ != nullptr && !list_store(*store_).has(*restored);
}

void RunEnd::abort() {
  shutdown_.close();
  checkpointer_.abandon_stuck_saves();
  checkpointer_.fence();
  has_stopped_early = true;
  // The objects may be in the middle of a step, which a retake must not save.
  checkpointer_.forget_retake();
  if (!shutdown_.is_preempted()) {
    points_.rely_on_step(ResumePoints::Reliance::Error);
    if (ranks_.several()) committer_.withdraw();
  }
  saver_.drain();
  const auto free_staging = c10::make_scope_exit([&] { staging_.clear(); });
  if (shutdown_.is_preempted()) return;
  if (const auto lack = shutdown_.await_mirror(Mirror::Wait::Briefly)) send_warning(*lack);
  if (steps_.needs_final_save() && !steps_.is_saved() && ranks_.leads()) {
    log_info("ended early, after an error or with no close(); step {} is not saved",
             steps_.current());
  }
}

}  // namespace dlrt
