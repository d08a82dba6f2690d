#pragma once

#include "checkpoint/mirror/listing.h"
#include "checkpoint/run/run_directory.h"

namespace dlrt {

/// Another job has claimed the mirror.
class TakenOver : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// The mirror answers, and has none of the job's files. Waiting seldom mends that.
class ClaimLost : public CheckpointError {
 public:
  ClaimLost()
      : CheckpointError("the mirror no longer has this run's files. Is its file system mounted?") {}
};

/// Who is writing a run.
struct RunWriter {
  std::string run;  ///< The run's id.
  std::string job;  ///< The job's token.
  int64_t generation = 0;
};

/// A job's right to write to a mirror, which it may get only after an outage has ended.
/// For one thread at a time.
class MirrorClaim {
 public:
  MirrorClaim(Store& store, const RunDirectory& run) : store_(store), run_(run) {}

  /// Remembers what a restore found there, having checked that it is this run's.
  void note_listing(const Listing& listing);
  bool was_listed() const { return listed_generation_.has_value(); }
  int64_t least_generation() const { return listed_generation_.value_or(0) + 1; }
  /// Throws if the listing has lost what was there before, as when a volume is unmounted.
  void check_still_there(const Listing& listing) const;

  /// Takes the first generation that is free, from the writer's on, and returns it.
  int64_t take(RunWriter writer, const Listing& listing, const std::stop_token& stop);
  /// Leaves it to `catch_up` to take the writer's own generation.
  void put_off(RunWriter writer);
  void catch_up(const std::stop_token& stop);

  bool is_held() const { return is_held_; }
  const RunWriter& writer() const { return writer_; }
  /// Throws `TakenOver` if a later job has come, and another error if this one's claim is gone.
  void check(const Listing& listing) const;

 private:
  void record_identity(const Listing& listing, const std::stop_token& stop);
  [[noreturn]] void fail_taken_over(int64_t generation) const;

  Store& store_;
  const RunDirectory& run_;
  RunWriter writer_;
  std::optional<int64_t> listed_generation_;
  std::optional<CheckpointId> listed_newest_;
  int64_t attempted_ = 0;  ///< The generation of a request that may have been carried out.
  bool is_held_ = false;
};

/// Throws if a mirror in a directory does not show this writer's claim. It costs no listing, and
/// keeps files from going to a bare mount point.
void require_mounted(Store& store, const RunWriter& writer);

}  // namespace dlrt
