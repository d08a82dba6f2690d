#pragma once

#include <mutex>

#include "checkpoint/manager/run_resources.h"
#include "checkpoint/restore/checkpoint_finder.h"

namespace dlrt {

/// Makes this job the one writer of its run, and gives each checkpoint its id and its ancestry.
/// For one thread at a time, but for `run_id`.
class RunClaim {
 public:
  explicit RunClaim(RunResources& shared);

  /// Becomes the run's writer, at `step`, unless it is already. Refuses if the run has checkpoints
  /// that no restore has seen. With `has_work_to_lose`, a mirror that has never answered is no
  /// error.
  void claim(int64_t step, bool has_work_to_lose);
  bool claimed() const { return generation_ != 0; }
  std::string run_id() const;

  /// The next checkpoint descends from the one that was found.
  void note_restore(const CheckpointFinder::Found& found);
  /// Whether the job has neither restored nor written.
  bool is_new_job() const { return !has_restored_ && !claimed(); }
  /// Records that the job was started from this step, or from `best_step`.
  void note_rollback(int64_t step);
  /// With its id and its provenance filled in.
  SaveRequest next_save(int64_t step, const Habits& habits);

  /// With a mirror, the ranks find out together at the first call. Without one they must share.
  StorageTopology topology();
  bool has_several_disks() const { return topology_.value_or(StorageTopology{}).count > 1; }
  /// Whether this rank looks after a disk that is not rank 0's.
  bool keeps_another_disk() const {
    return !ranks_.leads() && topology_.value_or(StorageTopology{}).keeper == ranks_.rank();
  }

 private:
  /// Returns whether the mirror is claimed too.
  bool claim_generation(int64_t least, bool has_work_to_lose);
  void refuse_unseen(const Listing& listing) const;
  void take_meter_log(const Listing& listing) const;
  void set_run_id(std::string id);

  const Retention& retention_;
  RankGroup& ranks_;
  RunDirectory& run_;
  Mirror* mirror_;
  Store* store_;
  Committer& committer_;

  std::optional<StorageTopology> topology_;
  bool has_restored_ = false;
  std::optional<CheckpointId> newest_seen_;  ///< By the last restore, on rank 0.
  RunWriter writer_;
  mutable std::mutex run_id_mutex_;
  Provenance provenance_;  ///< The last save's, on rank 0.
  int64_t generation_ = 0;
  int64_t sequence_ = 0;
};

}  // namespace dlrt
