#pragma once

#include <string>
#include <vector>

#include "checkpoint/run/retention.h"
#include "checkpoint/save/writer.h"

namespace dlrt {

/// What follows a run's commits, as its mirror does. This base class is that of a run with none.
class CommitListener {
 public:
  virtual ~CommitListener() = default;

  /// On rank 0's committing thread, after each change: all that the directory holds, and what
  /// retention would delete. Returns those of `doomed` that may be deleted now.
  virtual std::vector<CheckpointId> offer(const std::vector<Entry>& /*local*/,
                                          std::vector<CheckpointId> doomed) {
    return doomed;
  }
  /// On each rank's committing thread, before a snapshot is written. What it returns, if not null,
  /// may borrow the snapshot's staging memory.
  virtual PlainFileListener follow_write(const CheckpointId& /*id*/,
                                         const std::shared_ptr<Snapshot>& /*snapshot*/) {
    return nullptr;
  }
  /// The job is stopping, so nothing that can wait should be done.
  virtual void hurry() {}
  /// How often it has found committed files to be corrupt.
  virtual int64_t corruptions() const { return 0; }
  /// Where it keeps its copies, for the run's status file.
  virtual std::string location() const { return ""; }
};

}  // namespace dlrt
