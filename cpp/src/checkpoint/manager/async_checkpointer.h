#pragma once

#include <memory>
#include <mutex>

#include "checkpoint/manager/run_claim.h"

namespace dlrt {

/// What a SaveHandle stands for: the latest attempt at one save.
struct PendingSave {
  Path directory;
  int64_t step = 0;  ///< As asked for; a retake may be of a later one.

  Attempt attempt() const {
    const std::scoped_lock lock(mutex_);
    return attempt_;
  }
  void set_attempt(Attempt attempt) {
    const std::scoped_lock lock(mutex_);
    attempt_ = std::move(attempt);
  }

 private:
  mutable std::mutex mutex_;
  Attempt attempt_;
};

/// Throws the error for a save that was dropped because its state changed during the copy.
[[noreturn]] void fail_as_torn(int64_t step);

/// Takes snapshots of a state and sees them committed. It decides how to save, and never when.
/// For one thread at a time.
class AsyncCheckpointer {
 public:
  AsyncCheckpointer(RunResources& shared, RunClaim& claim, Overlap overlap);

  struct Plan {
    ResumeNote note;
    Habits habits;
    bool may_overlap = false;
    bool prunes = true;
    bool is_provisional = false;
    bool is_transient = false;    ///< Rank 0's counts.
    std::optional<Value> random;  ///< In place of the present random state.
  };
  std::shared_ptr<PendingSave> save(int64_t step, const Plan& plan);
  /// Stands for a checkpoint that is there.
  std::shared_ptr<PendingSave> finished_save(const CheckpointId& id) const;

  /// Ends the last save's deferred copy; with `wait` false, only if that needs no waiting.
  void fence(bool wait = true) {
    if (copying_) end_copy(wait);
  }

  /// Waits for all that has been asked of the committer. It leaves a failure to be thrown.
  void drain() {
    fence();
    committer_.drain();
  }

  /// An optimizer is about to step, or its step to be captured in a graph. A replay may give no
  /// such word, so a copy is deferred only while updates are announced, and never after a capture.
  void note_update(bool is_captured);
  /// Pins, in the background, the staging memory that the state needs as it now is.
  void pin_ahead();
  /// After an error: drops the saves that wait for a device which no longer moves.
  void abandon_stuck_saves();

  /// Whether the last save found the optimizer changed under it. The next `save` replaces it.
  bool needs_retake() const {
    return committer_.has_seen_tearing() && overlapped_ && dropped_last();
  }
  void forget_retake() { overlapped_ = false; }

  /// Whether the last save has ended with neither a commit nor a failure.
  bool dropped_last() const;
  size_t last_blocking_bytes() const { return blocking_bytes_; }  ///< See `Snapshot`.
  int64_t last_step() const { return latest_ ? latest_->step : 0; }

 private:
  bool may_copy_on_device(int64_t step) const;
  void end_copy(bool wait);

  const State& state_;
  RankGroup& ranks_;
  RandomState& random_;
  const ScriptStart& start_;
  const Path directory_;
  Staging& staging_;
  Committer& committer_;
  RunClaim& claim_;

  const Overlap overlap_;
  enum class Updates { Unseen, Announced, Captured } updates_ = Updates::Unseen;  ///< Since a save.
  DeviceCopier device_copier_;
  std::vector<std::weak_ptr<Snapshot>> unwritten_;
  std::shared_ptr<Snapshot> copying_;
  std::shared_ptr<PendingSave> latest_;
  size_t blocking_bytes_ = 0;
  bool overlapped_ = false;  ///< Whether the last save may have.
};

}  // namespace dlrt
