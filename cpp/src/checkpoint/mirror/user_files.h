#pragma once

#include <set>

#include "checkpoint/mirror/listing.h"
#include "checkpoint/run/run_directory.h"

namespace dlrt {

/// The files that a script keeps in its run's directory, such as its configuration and its logs.
/// The mirror has them under `user_files_name`. For one thread at a time.
class UserFiles {
 public:
  /// `only` is as `CheckpointOptions::mirror_files`.
  UserFiles(Store& store, const RunDirectory& run, std::optional<std::vector<std::string>> only)
      : store_(store), run_(run), only_(std::move(only)) {}

  /// Downloads those that this disk lacks, or has from before a job on another disk.
  void fetch(const Listing& listing);

  struct Changes {
    Objects changed;  ///< By their paths in the directory.
    Keys deleted;     ///< Only files that this job has seen.
  };
  Changes find_changes(const Listing& listing);
  void upload(const Objects& changed, const std::stop_token& stop);
  void remove(const Keys& deleted, const std::stop_token& stop);

 private:
  bool is_wanted(const std::string& top_name) const;
  void scan(const std::string& folder, Objects& found);
  void skip(const std::string& name, std::string_view why);
  void install(const Path& download, const std::string& name, const FileStatus& there,
               int64_t generation);

  Store& store_;
  const RunDirectory& run_;
  const std::optional<std::vector<std::string>> only_;
  Objects uploaded_;  ///< As each was on the disk when the mirror last got it.
  std::set<std::string> skipped_;
};

}  // namespace dlrt
