#pragma once

#include "checkpoint/manager/step_saver.h"

namespace dlrt {

/// Saves the steps that are not saved yet, when a run ends or is about to load something else. The
/// script may have loaded other weights by then, such as an average, so it saves the trained ones.
class FinalSave {
 public:
  FinalSave(RunResources& shared, const RunClaim& claim, AsyncCheckpointer& checkpointer,
            Shutdown& shutdown, const WeightGuard& weights, const ResumePoints& points,
            StepCounter& steps, StepSaver& saver);

  /// All ranks call it together. Returns null if there was nothing to save.
  std::shared_ptr<PendingSave> save(bool prunes);

 private:
  const State& state_;
  const RankGroup& ranks_;
  const RunClaim& claim_;
  AsyncCheckpointer& checkpointer_;
  Shutdown& shutdown_;
  const WeightGuard& weights_;
  const ResumePoints& points_;
  StepCounter& steps_;
  StepSaver& saver_;
};

}  // namespace dlrt
