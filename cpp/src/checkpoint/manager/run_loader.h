#pragma once

#include "checkpoint/manager/last_restore.h"

namespace dlrt {

/// Loads checkpoints into a manager's state. Only while no save is in flight.
class RunLoader {
 public:
  RunLoader(RunResources& shared, RunClaim& claim, ResumePoints& points);

  /// Loads a checkpoint, and makes it the parent of the next.
  Restored restore(const RestoreOptions& options);
  /// Loads as `load_state_dict` would, and leaves the run where it is. Returns the step.
  int64_t load_only(const RestoreOptions& options);
  /// Whether one of those is under way, so that what the objects report is no training.
  bool is_loading() const { return is_loading_; }

  /// A restore from S3 leaves no tensors on the disk, but a script may go on to read its last or
  /// its best checkpoint there. This downloads those, if all the ranks have one disk.
  void complete_local_copies();
  /// The same for one checkpoint. A save may be in flight.
  void complete_local_copy(const CheckpointId& id) const;

  /// The first save may be hours away, so what would spoil it is looked for now. Returns why the
  /// job may not train from step 0, or an empty text.
  std::string check_fresh_start();

 private:
  RestoreTarget target(bool is_first);
  void fetch_user_files(const Listing& on_rank_0);

  const State& state_;
  const Retention& retention_;
  RankGroup& ranks_;
  RandomState& random_;
  ScriptStart& start_;
  RunDirectory& run_;
  Staging& staging_;
  Mirror* mirror_;
  Store* store_;
  Committer& committer_;
  RunClaim& claim_;
  ResumePoints& points_;

  bool is_loading_ = false;
  bool has_streamed_ = false;
};

}  // namespace dlrt
