#pragma once

#include <set>

#include "checkpoint/load/checkpoint_reader.h"
#include "checkpoint/run/run_directory.h"
#include "storage/stores.h"

namespace dlrt {

/// Brings one checkpoint's files from a mirror into a run's directory, as a reader asks for them.
class Fetcher {
 public:
  /// With no `mirror`, there is no remedy for any damage.
  Fetcher(const RunDirectory& run, Store* mirror, const std::string& name)
      : run_(run),
        disk_(run.disk()),
        mirror_(mirror),
        checkpoint_(run.path() / name),
        id_(CheckpointId::parse(name).value_or(CheckpointId{})) {}

  /// The files whose copies in the mirror might mend this. Throws `CorruptionError` if they have
  /// been tried.
  Keys remedy_for(const CorruptionError& damage, const CheckpointReader* stored);
  /// Only the disk's keeper `downloads`. The other ranks there take note.
  void fetch(const std::set<std::string>& files, bool downloads);
  /// After a good load: warns of what was mended, and with `may_stand_alone`, marks a checkpoint
  /// that is now whole. The load did without the files in `avoided`.
  void finish(bool may_stand_alone, const std::set<std::string>& avoided);

 private:
  void download(const std::set<std::string>& files);
  bool link_from_sibling(const std::string& file);

  const RunDirectory& run_;
  FileSystem& disk_;
  Store* mirror_;
  const Path checkpoint_;
  const CheckpointId id_;
  std::map<std::string, int> tries_;
  std::set<std::string> linked_;
  std::vector<std::string> mended_;
};

/// The mirror that a checkpoint was last fetched from, or an empty text. The run may then have
/// checkpoints that this directory has never had.
std::string mirror_fetched_from(const RunDirectory& run);

/// Downloads the files that a restore read straight from `mirror`, so that the directory's copy of
/// that checkpoint stands alone. Ranks that call it at the same time take turns.
void fetch_missing_files(const RunDirectory& run, Store& mirror, const CheckpointId& id);

}  // namespace dlrt
