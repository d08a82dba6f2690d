#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "checkpoint/mirror/remote_run.h"
#include "checkpoint/run/deadline_estimator.h"

namespace dlrt {

/// Rank 0's thread that keeps the mirror up: it picks the next thing to do, and tries again after a
/// failure. No call waits for it. Thread safe.
class Uploader {
 public:
  Uploader(RemoteRun& remote_run, const RunDirectory& run, UploadCoordinator& coordinator,
           DeadlineEstimator& estimator, std::string location);
  Uploader(const Uploader&) = delete;
  ~Uploader() { stop(); }

  /// Says what the disk holds. Returns those of `doomed` that may be deleted now.
  std::vector<CheckpointId> offer(std::vector<Entry> local, std::vector<CheckpointId> doomed);
  /// Also looks for changes to the script's own files.
  void retry_now();
  /// Drops what stands in the newest checkpoint's way, unless that cannot arrive in time anyway.
  void hurry(std::optional<double> seconds_left);
  void stop();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  void announce_news();
  void serve();
  void work(Lock& lock, const RemoteRun::Owed& owed, const std::vector<Entry>& unrecorded);
  void upload(Lock& lock, const Entry& entry);
  void sync_user_files(Lock& lock, bool owes_checkpoint);
  void prune(Lock& lock);
  void note_failure(const std::string& why);

  RemoteRun& remote_run_;  ///< The thread's own.
  const RunDirectory& run_;
  UploadCoordinator& coordinator_;
  DeadlineEstimator& estimator_;
  const std::string location_;

  std::mutex mutex_;
  std::condition_variable changed_;
  MirrorProgress progress_;
  std::vector<Entry> local_;
  std::vector<Entry> recordable_;  ///< Also those of which this disk has only a part.
  std::vector<CheckpointId> damaged_;
  std::optional<CheckpointId> sending_;
  std::optional<CheckpointId> provisional_;
  /// A checkpoint may refer to the script's own files, such as its best model. They therefore go
  /// first, unless they have just failed or time is short.
  enum class FilesDue { No, BeforeCheckpoint, AfterCheckpoint };
  FilesDue files_due_ = FilesDue::No;
  bool is_sending_shared_ = false;
  bool is_backfilling_ = false;  ///< What is being sent would give way to any new checkpoint.
  bool is_connected_;            ///< The claim is held, and the mirror has been listed.
  bool has_news_ = false;
  bool sent_newest_last_ = false;
  bool sent_files_last_ = false;
  bool hurried_ = false;
  bool stopping_ = false;
  std::stop_source cancel_;
  std::chrono::duration<double> pause_{};
  Clock::time_point next_try_;
  Clock::time_point next_warning_;
  bool warned_of_pruning_ = false;
  std::jthread thread_;
};

}  // namespace dlrt
