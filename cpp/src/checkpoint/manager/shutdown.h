#pragma once

#include "checkpoint/manager/async_checkpointer.h"

namespace dlrt {

/// How a job makes its saves safe and leaves: the waits for the mirror, the status, and
/// `Preempted`.
class Shutdown {
 public:
  Shutdown(RunResources& shared, const RunClaim& claim, AsyncCheckpointer& checkpointer);

  bool is_preempted() const { return preempted_; }
  /// From now on, nothing is saved, and a stop is not thrown a second time.
  void close() { closed_ = true; }
  bool is_closed() const { return closed_; }

  /// Returns a sentence if the mirror then lacks the last commit.
  std::optional<std::string> await_mirror(Mirror::Wait how);
  void require_mirrored(Mirror::Wait how);
  /// The same for all uploads so far. Once closed, it does not wait through an outage.
  void require_uploads() {
    require_mirrored(closed_ ? Mirror::Wait::Briefly : Mirror::Wait::Uploads);
  }
  /// No rank goes on until it is written, since a launcher ends the others once one has left.
  void announce_status(const char* status, int64_t step);

  // These two are for when the last save is on the disk.

  /// All ranks stop together.
  [[noreturn]] void stop(int64_t step);
  /// This rank stops them all, from inside an evaluation.
  [[noreturn]] void halt(int64_t step);
  /// Throws `Preempted` if another rank has done that.
  void stop_if_halted();
  /// `RankGroup::combine`. Another rank may still be evaluating, and may halt in place of coming
  /// here.
  std::string combine(const std::string& purpose, const RankGroup::Work& work,
                      const ControlGroup::Combine& combine);

 private:
  void drain();
  void await_mirror_at_notice();
  [[noreturn]] void throw_preempted();

  const std::shared_ptr<StopSignal>& watcher_;
  RunObserver& observer_;
  RankGroup& ranks_;
  const RunDirectory& run_;
  Mirror* mirror_;
  Committer& committer_;
  const RunClaim& claim_;
  AsyncCheckpointer& checkpointer_;

  std::optional<std::string> lack_;  ///< What the mirror lacked at a notice.
  bool awaited_at_notice_ = false;
  bool preempted_ = false;
  bool closed_ = false;
};

}  // namespace dlrt
