#pragma once

namespace dlrt {

/// What a training loop should do at the end of this step.
enum class Action { Continue, Save, Stop };

/// What a CheckpointManager needs of a SpotWatcher.
class StopSignal {
 public:
  virtual ~StopSignal() = default;

  /// Called once a step. `Save` is given once for its cause; `Stop` is given from then on.
  virtual Action check() = 0;

  /// In place of `check`, for a caller that gets the ranks to agree by itself.
  virtual Action check_alone() { return check(); }

  /// Whether `check_alone` would say `Stop`. Uses up no `Save`.
  virtual bool stopping() = 0;
};

}  // namespace dlrt
