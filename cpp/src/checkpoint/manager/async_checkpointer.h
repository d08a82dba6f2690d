#pragma once

#include <memory>
#include <mutex>

#include "checkpoint/restore/restore.h"
#include "checkpoint/mirror/mirror.h"
#include "checkpoint/run/committer.h"
#include "checkpoint/state/random_state.h"
#include "dlrt/checkpoint.h"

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

/// Takes snapshots of a state and sees them committed. It decides how to save, and never when.
/// For one thread at a time.
class AsyncCheckpointer {
 public:
  AsyncCheckpointer(const Path& directory, State objects, const CheckpointOptions& options);

  /// Loads a checkpoint, and makes it the parent of the next. Only while idle.
  Restored restore(const RestoreOptions& options);
  /// Loads as `restore` does, or `options.source` whatever the run has, but changes no parent.
  /// Returns the step.
  int64_t load_aside(const RestoreOptions& options);
  /// For a job that only evaluates, and so must not disturb one that trains.
  void record_without_claim(const CheckpointId& id, Metrics metrics);
  /// Records that the job was started from this step, or from `best_step`.
  void note_rollback(int64_t step);
  std::string run_id() const;

  /// Becomes the run's writer, at `step`, unless it is already. Refuses if the run has checkpoints
  /// that no restore has seen. With `has_work_to_lose`, a mirror that has never answered is no
  /// error.
  void claim(int64_t step, bool has_work_to_lose);
  bool claimed() const { return generation_ != 0; }

  /// With a mirror, the ranks find out together at the first call. Without one they must share.
  StorageTopology topology();
  bool is_split() const { return topology_.value_or(StorageTopology{}).count > 1; }
  /// Whether this rank has the care of a disk that is not rank 0's.
  bool keeps_another_disk() const {
    return !ranks.leads() && topology_.value_or(StorageTopology{}).keeper == ranks.rank();
  }
  Store* store() const { return mirror ? &mirror->store() : nullptr; }

  struct Plan {
    ResumeNote note;
    Habits habits;
    bool may_overlap = false;
    bool prunes = true;
    bool is_provisional = false;
    std::optional<Value> random;  ///< In place of the present random state.
  };
  std::shared_ptr<PendingSave> save(int64_t step, const Plan& plan);
  /// Stands for a checkpoint that is there.
  std::shared_ptr<PendingSave> finished_save(const CheckpointId& id) const;

  /// Ends the last save's deferred copy; with `wait` false, only if that needs no waiting.
  void fence(bool wait = true) {
    if (copying_) end_copy(wait);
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
    return committer.has_seen_tearing() && overlapped_ && dropped_last();
  }
  void forget_retake() { overlapped_ = false; }

  /// Whether the last save has ended with neither a commit nor a failure.
  bool dropped_last() const;

  const State state;
  RankGroup ranks;
  RandomState random;
  ScriptStart start;
  RunDirectory run;
  Staging staging;
  DeadlineEstimator estimator;
  const std::unique_ptr<Mirror> mirror;  ///< Or null.
  Committer committer;

 private:
  /// Returns whether the mirror is claimed too.
  bool claim_generation(int64_t least, bool has_work_to_lose);
  void refuse_unseen(const Listing& listing) const;
  void take_meter_log(const Listing& listing) const;
  void set_run_id(std::string id);
  bool may_copy_on_device(int64_t step) const;
  void end_copy(bool wait);

  const Overlap overlap_;
  const Retention retention_;
  std::optional<StorageTopology> topology_;
  bool has_restored_ = false;
  std::optional<CheckpointId> newest_seen_;  ///< By the last restore, on rank 0.
  RunWriter writer_;
  mutable std::mutex run_id_mutex_;
  Provenance provenance_;  ///< The last save's, on rank 0.
  int64_t generation_ = 0;
  int64_t sequence_ = 0;
  enum class Updates { Unseen, Announced, Captured } updates_ = Updates::Unseen;  ///< Since a save.
  DeviceCopier device_copier_;
  std::vector<std::weak_ptr<Snapshot>> unwritten_;
  std::shared_ptr<Snapshot> copying_;
  std::shared_ptr<PendingSave> latest_;
  bool overlapped_ = false;  ///< Whether the last save may have.
};

}  // namespace dlrt
