#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "checkpoint/mirror/file_upload.h"
#include "distributed/control_plane.h"

namespace dlrt {

/// How far the mirror has come, as rank 0 knows it.
struct MirrorProgress {
  std::optional<CheckpointId> newest;  ///< In the mirror.
  bool settled = true;                 ///< Nothing is waiting to go there.
  bool pruned = true;
  int64_t failures = 0;              ///< Ever.
  std::string error;                 ///< Of the last attempt, if that failed.
  std::string takeover;              ///< The error, once another job has claimed the mirror.
  bool is_gone = false;              ///< The last attempt found the job's claim lost.
  std::optional<CheckpointId> lost;  ///< A pinned one that cannot be uploaded.
  int64_t damages = 0;               ///< How often a disk's files have proved damaged.
  bool is_claimed = false;
};

/// The ranks' side of a mirror. Rank 0 alone decides what is uploaded: it asks one rank of each
/// other disk for that disk's files, and tells all ranks how it goes. No training thread takes
/// part. Thread safe.
class UploadCoordinator {
 public:
  /// Uploads those of a checkpoint's files that this rank's disk has.
  using Send = std::function<Sent(const SendRequest&, const std::stop_token&)>;

  UploadCoordinator(std::shared_ptr<ControlPlane> job, Send send);
  UploadCoordinator(const UploadCoordinator&) = delete;
  ~UploadCoordinator();

  /// From now on, this rank answers for its early uploads, and perhaps for its disk.
  void serve(bool keeps_a_disk);

  /// On rank 0: sends from its own disk and, at the same time, from those of `helpers` other ranks.
  Sent send(const SendRequest& request, size_t helpers, const std::stop_token& stop);
  /// On rank 0: waits for each rank's `EarlyUpload`, and returns the bytes that arrived. A rank
  /// that is lost, or far slower than this one, is not waited for.
  size_t await_early_uploads(const CheckpointId& id, const std::stop_token& stop);
  void publish(const MirrorProgress& progress);

  MirrorProgress progress() const;
  bool is_taken_over() const;  ///< Cheap enough for each step.
  /// While `awaits`, rank 0 is checked on, and this throws if it is lost.
  void watch(bool awaits);

 private:
  struct Shared;
  void answer();

  std::shared_ptr<ControlPlane> job_;
  Send send_;
  std::shared_ptr<Shared> shared_;
  std::jthread thread_;
};

}  // namespace dlrt
