#pragma once

#include "checkpoint/restore/checkpoint_finder.h"

namespace dlrt {

/// What a user names to read from: a run or one of its checkpoints, in a directory or on S3.
class Location {
 public:
  /// What comes from S3 is kept in `cache`, which must have a `scratch_name`, while this lives.
  /// All ranks make it together.
  Location(const std::string& location, const std::shared_ptr<FileSystem>& disk, const Path& cache,
           RankGroup& ranks, StorageTopology topology = {});
  Location(const Location&) = delete;
  ~Location();

  /// Loads the one checkpoint, or the run's chosen one. Throws if there is none. What a job has
  /// left only in the mirror of a directory is read from there.
  CheckpointReader& load(const Choice& choice, const CheckpointFinder::Load& load);

  Store* remote() const { return remote_.get(); }  ///< Null for a directory.

  std::optional<std::string> checkpoint;  ///< Its name in the run, if only one was named.
  std::unique_ptr<RunDirectory> run;
  std::unique_ptr<CheckpointFinder> finder;

 private:
  /// The checkpoint's location, or an empty text if it is not to be read from a mirror.
  std::string find_in_mirror(const Choice& choice) const;

  RankGroup& ranks_;
  const Path cache_;
  const StorageTopology topology_;
  std::optional<TemporaryDirectory> scratch_;
  std::unique_ptr<Location> in_mirror_;
  std::unique_ptr<Store> remote_;
  bool owns_cache_ = false;
};

}  // namespace dlrt
