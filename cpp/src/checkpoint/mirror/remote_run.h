#pragma once

#include <atomic>
#include <set>

#include "checkpoint/mirror/claim.h"
#include "checkpoint/mirror/upload_coordinator.h"
#include "checkpoint/mirror/user_files.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// The mirror's content, as the job's rank 0 knows and changes it. For one thread at a time.
///
/// A checkpoint's keys name the job that made it, or are random, so no job writes over another's.
/// Before a manifest goes in, and before anything is deleted, it checks the job's claim.
class RemoteRun {
 public:
  RemoteRun(Store& store, const RunDirectory& run, UploadCoordinator& coordinator,
            const CheckpointOptions& options)
      : claim(store, run),
        store_(store),
        run_(run),
        coordinator_(coordinator),
        retention_(options.retention),
        user_files_(store, run, options.mirror_files) {}

  /// Starts from a listing, with `helpers` other disks.
  void begin(Listing listing, size_t helpers);
  /// Takes the claim that an outage had put off.
  void catch_up(const std::stop_token& stop);

  std::optional<CheckpointId> newest() const;
  void mark_damaged(const CheckpointId& id) { damaged_.insert(id.name()); }
  void give_up_on(const CheckpointId& id) { given_up_.insert(id.name()); }

  /// The local checkpoints that the mirror lacks and that retention keeps, newest first.
  struct Owed {
    std::vector<Entry> urgent;  ///< The newest resume point, and then the newest of all.
    std::vector<Entry> pinned;
    std::vector<Entry> recent;         ///< Those that only `keep_last` keeps.
    std::optional<CheckpointId> lost;  ///< A pinned one that proved damaged on the disk.
  };
  Owed owed(const std::vector<Entry>& local) const;
  /// Of the checkpoints that it has, those whose metrics, note or pin it lacks.
  std::vector<Entry> unrecorded(const std::vector<Entry>& local) const;
  /// Whether it lacks a shared file of this checkpoint, which the next would need too.
  bool lacks_shared(const std::vector<std::string>& files) const;

  /// Returns the bytes sent. Throws `CorruptionError` if the disks no longer have sound files.
  size_t upload(Entry entry, const Manifest& manifest, const std::stop_token& stop);
  void record(const std::vector<Entry>& entries, const std::stop_token& stop);
  void fetch_user_files(const Listing& listing);
  /// Uploads the script's own files. Returns false if some are yet to be deleted, which needs
  /// `may_delete`.
  bool sync_user_files(bool may_delete, const std::stop_token& stop);
  /// `provisional` is as in `Entry`.
  void prune(const std::optional<CheckpointId>& provisional, const std::stop_token& stop);

  MirrorClaim claim;
  std::atomic<bool> hurried = false;  ///< Any thread may set it, to leave out what can wait.

 private:
  bool holds(const CheckpointId& id) const {
    return listing_.has(id) && !damaged_.contains(id.name());
  }
  std::vector<Entry> entries() const;
  void adopt(Listing listing);
  SendRequest request_for(const CheckpointId& id, const Keys& files) const;
  void add_meter_log(std::vector<Upload>& uploads) const;
  void note_recorded(const std::vector<Entry>& entries, const std::vector<Upload>& uploads);
  void find_broken_files();
  bool is_doubtful(const CheckpointId& id) const;
  void mark_abandoned(const Lineage& lineage, const std::stop_token& stop);

  Store& store_;
  const RunDirectory& run_;
  UploadCoordinator& coordinator_;
  const Retention retention_;
  UserFiles user_files_;
  size_t helpers_ = 0;
  Listing listing_;
  int64_t uploads_ = 0;
  Summaries summaries_;
  std::map<std::string, std::string>
      recorded_;                     ///< The sidecars that this job sent, by checkpoint.
  std::optional<size_t> log_bytes_;  ///< Of the meter's log, as it was last sent.
  std::set<std::string> sent_;       ///< Keys, since the last manifest went in.
  std::set<std::string> broken_;     ///< Keys whose objects have the wrong size, or may be gone.
  std::set<std::string> damaged_;
  std::set<std::string> tried_;
  std::set<std::string> given_up_;
};

}  // namespace dlrt
