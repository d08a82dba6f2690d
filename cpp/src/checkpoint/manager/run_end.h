#pragma once

#include "checkpoint/manager/divergence_check.h"

namespace dlrt {

/// What `close` does after the final save: it waits for the disk and the mirror, and records
/// whether the run is finished.
class RunEnd {
 public:
  RunEnd(RunResources& shared, RunClaim& claim, AsyncCheckpointer& checkpointer, Shutdown& shutdown,
         ResumePoints& points, const LastRestore& last_restore, const StepCounter& steps,
         StepSaver& saver, DivergenceCheck& divergence);

  /// All ranks call it together.
  void finish();
  /// After an error. It starts no save, and waits for no other rank.
  void abort();

 private:
  bool was_left_unfinished() const;

  RankGroup& ranks_;
  const RunDirectory& run_;
  Staging& staging_;
  Store* store_;
  Committer& committer_;
  RunClaim& claim_;
  AsyncCheckpointer& checkpointer_;
  Shutdown& shutdown_;
  ResumePoints& points_;
  const LastRestore& last_restore_;
  const StepCounter& steps_;
  StepSaver& saver_;
  DivergenceCheck& divergence_;
};

}  // namespace dlrt
