#pragma once

#include "checkpoint/mirror/early_upload.h"
#include "checkpoint/mirror/uploader.h"
#include "checkpoint/run/commit_listener.h"
#include "checkpoint/save/rank_group.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// A run's second place, as each rank's manager sees it. `offer` is for the committer's thread, and
/// the rest for one other thread at a time.
class Mirror final : public CommitListener {
 public:
  Mirror(const CheckpointOptions& options, const RunDirectory& run, DeadlineEstimator& estimator);

  Store& store() const { return *store_; }
  /// On one rank of each disk, before the job's first step.
  void fetch_user_files(const Listing& listing) { remote_run_.fetch_user_files(listing); }

  // On rank 0, these four make the job the mirror's writer. After an outage that happens in the
  // background, if `may_put_off`.

  void note_listing(const Listing& listing) { remote_run_.claim.note_listing(listing); }
  /// Empty in an outage.
  std::optional<Listing> look(bool may_put_off);
  /// Returns the generation, which is at least the writer's. In an outage it empties `listing`.
  int64_t claim(RunWriter writer, std::optional<Listing>& listing);
  /// Once the directory is claimed too. There are `helpers` other disks. Returns whether the
  /// mirror is claimed.
  bool start(std::optional<Listing> listing, size_t helpers);

  /// On the rank that answers for another disk: checks its own access, and then serves rank 0.
  void join(const RunWriter& writer, bool is_claimed, const RankGroup& ranks);
  /// On any other rank but 0, which uploads only its own files, and only from staging memory.
  void follow() { coordinator_.serve(/*keeps_a_disk=*/false); }
  PlainFileListener follow_write(const CheckpointId& id,
                                 const std::shared_ptr<Snapshot>& snapshot) override;
  /// For `Staging::set_recall`. Thread safe.
  void return_staging() { early_upload_.cancel(); }
  /// On rank 0, as `Uploader::offer`.
  std::vector<CheckpointId> offer(const std::vector<Entry>& local,
                                  std::vector<CheckpointId> doomed) override;

  void check_claim() const;  ///< Throws if a later job has been seen there.
  int64_t corruptions() const override { return coordinator_.progress().damages; }
  std::string location() const override { return store_->location; }
  void hurry() override { remote_run_.hurried = true; }

  enum class Wait {
    Uploads,  ///< Through an outage, up to the time-out.
    Pruning,  ///< The same, and until old checkpoints are deleted.
    Briefly,  ///< Until an attempt fails.
    Notice    ///< As `Uploads`, with the newest checkpoint ahead of all else.
  };
  /// Waits, but never past the deadline of a notice. If the mirror then lacks `wanted`, returns a
  /// sentence that says so, and why.
  std::optional<std::string> await(const std::optional<CheckpointId>& wanted, Wait wait,
                                   StopSignal* watcher);
  void stop();

 private:
  Sent send(const SendRequest& request, const std::stop_token& stop);
  bool still_has(const CheckpointId& id) const;  ///< For a mirror in a directory.

  struct WaitResult {
    /// As it was when the wait ended. By now the uploader may have been given more to check.
    MirrorProgress progress;
    std::string cause;  ///< Why the wait was given up, or empty.
  };
  WaitResult wait_until_settled(Wait wait, StopSignal* watcher);

  const RunDirectory& run_;
  DeadlineEstimator& estimator_;
  const double timeout_;
  const std::shared_ptr<Store> store_;  ///< Shared with a listing that may never return.
  RunWriter writer_;
  EarlyUpload early_upload_{*store_};
  UploadCoordinator coordinator_;
  RemoteRun remote_run_;
  std::optional<Uploader> uploader_;
  bool stopped_ = false;
  /// Ctrl-C ended a wait, and nothing was saved since. The exit that follows must not wait again.
  std::atomic<bool> was_interrupted_ = false;
};

}  // namespace dlrt
