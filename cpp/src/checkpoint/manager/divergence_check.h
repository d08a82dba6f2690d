#pragma once

#include "checkpoint/manager/step_saver.h"

namespace dlrt {

/// Ends a run whose trainable weights were saved with NaN or infinity in them, before it can
/// replace its good checkpoints.
class DivergenceCheck {
 public:
  DivergenceCheck(RunResources& shared, StepSaver& saver)
      : state_(shared.state), run_(shared.run), committer_(shared.committer), saver_(saver) {}

  /// Takes in what the last commit found.
  void update();
  void note_restore(const Restored& restored);
  /// `update`, as the job takes a step from what it has restored.
  void note_step();
  /// With `checks_live_weights`, it passes if the script has mended those weights since.
  void check(bool checks_live_weights);

 private:
  const State& state_;
  RunDirectory& run_;
  Committer& committer_;
  StepSaver& saver_;

  std::vector<std::string> nonfinite_;                      ///< In the run's newest checkpoint.
  std::optional<std::vector<std::string>> after_rollback_;  ///< In an earlier one that is restored.
};

}  // namespace dlrt
