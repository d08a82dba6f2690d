#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>

#include "checkpoint/run/commit_listener.h"
#include "checkpoint/run/deadline_estimator.h"
#include "checkpoint/run/run_directory.h"
#include "checkpoint/run/storage_topology.h"
#include "checkpoint/save/commit_protocol.h"
#include "support/work_queue.h"

namespace dlrt {

/// One attempt to save.
struct Attempt {
  CheckpointId id;
  std::shared_future<SaveOutcome> outcome;
};

struct SaveRequest {
  CheckpointId id;
  Provenance provenance;
  ResumeNote note;
  bool prunes = true;
  bool is_provisional = false;  ///< Until it is annotated.
};

/// Makes every change to a run's directory, in the order asked, on a thread of its own.
/// Its methods are for one thread at a time.
class Committer {
 public:
  /// `listener` may be null.
  Committer(RunDirectory& run, RankGroup& ranks, CommitListener* listener,
            DeadlineEstimator& estimator, const CheckpointOptions& options);

  // Only while idle.

  /// The next checkpoint's parent. `own` is what this rank wrote of it, if that has been verified.
  void set_parent(std::optional<CheckpointId> parent, const std::optional<Manifest>& own);
  const std::optional<CheckpointId>& parent() const { return parent_; }
  void set_topology(StorageTopology topology) { topology_ = topology; }
  void set_job(std::string token) { job_ = std::move(token); }
  /// On rank 0: tells the listener what there is, and returns the checkpoints that may be pruned.
  std::vector<CheckpointId> review();

  // At any time.

  Attempt save(SaveRequest request, std::shared_ptr<Snapshot> snapshot);
  /// Replaces a checkpoint's note. If it is not committed yet, it will be with this one.
  void annotate(const CheckpointId& id, ResumeNote note);
  void record(const CheckpointId& id, Metrics metrics);
  void set_status(const char* status, int64_t step);
  /// Tells the other ranks that this one takes part in no save after those already asked for.
  void withdraw();

  void prune();
  /// From now on, a save does nothing that can wait.
  void hurry();

  /// Whether a save has ever been dropped because its state changed as it was being copied.
  bool has_seen_tearing() const { return has_seen_tearing_; }
  /// The last commit's tensors that are not finite, if there has been one since the last call.
  std::optional<std::vector<std::string>> take_nonfinite();

  bool has_unwritten_notes() const { return unwritten_notes_ > 0; }
  bool idle() { return queue_.idle(); }
  void drain() { queue_.drain(); }
  bool has_failure() const { return queue_.has_failure(); }
  void throw_failure() { queue_.throw_failure(); }

 private:
  void enqueue(std::function<void()> job);
  SaveOutcome commit(const SaveRequest& request, const std::shared_ptr<Snapshot>& snapshot);
  void commit_on_each_disk(const SaveRequest& request, const Path& directory,
                           const std::string& text, const Manifest& manifest);
  Path begin(const CheckpointId& id);
  void prune_after(const CheckpointId& id,
                   const std::function<std::vector<CheckpointId>()>& choose);
  void publish(const SaveRequest& request, const Manifest& manifest);
  /// Returns whether there was one that had not been written.
  bool flush_note(const CheckpointId& id);
  void post_nonfinite(std::vector<std::string> names);
  void mark_abandoned(const std::vector<Entry>& entries, const Lineage& lineage);
  std::exception_ptr explain(const CheckpointId& id, const Snapshot& snapshot,
                             const std::exception& error);
  void warn_of_risks(const CheckpointId& id, const Manifest& manifest);

  RunDirectory& run_;
  RankGroup& ranks_;
  CommitListener no_listener_;
  CommitListener& listener_;
  DeadlineEstimator& estimator_;
  const Retention retention_;
  StorageTopology topology_;
  std::string job_;
  std::atomic<bool> hurried_ = false;
  std::atomic<bool> has_seen_tearing_ = false;
  std::atomic<bool> has_nonfinite_news_ = false;
  std::atomic<int> unwritten_notes_ = 0;

  std::mutex mutex_;
  std::map<std::string, ResumeNote> notes_;  ///< By checkpoint, those that are not written yet.
  std::vector<std::string> nonfinite_;

  // The thread's own.
  std::optional<CheckpointId> parent_;
  DedupIndex dedup_index_;
  bool was_finite_ = true;
  bool prunes_ = true;
  std::optional<CheckpointId> provisional_;
  int64_t corruptions_seen_ = 0;
  enum class Ranking { Unknown, MetricMissing, Settled } ranking_ = Ranking::Unknown;

  WorkQueue queue_{"dlrt-commit"};
};

}  // namespace dlrt
