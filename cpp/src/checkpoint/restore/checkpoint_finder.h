#pragma once

#include <functional>

#include "checkpoint/load/checkpoint_reader.h"
#include "checkpoint/mirror/listing.h"
#include "checkpoint/run/resume_selector.h"
#include "checkpoint/run/storage_topology.h"

namespace dlrt {

/// A run's checkpoints wherever they lie, for reading. Tensors that the directory lacks are read
/// straight from a mirror that can do that. Any other file that a rank needs, and finds missing or
/// damaged, is fetched into the directory.
class CheckpointFinder {
 public:
  /// `mirror` may be null.
  CheckpointFinder(RunDirectory& directory, Store* mirror, RankGroup& ranks,
                   StorageTopology topology = {})
      : run_(directory), mirror_(mirror), ranks_(ranks), topology_(topology) {}

  std::string location() const;
  /// Newest first, and listed anew. Only with `metrics` do the entries have more than an id.
  std::vector<Entry> list(bool metrics = false);

  /// What `load_first_good` would try first. It changes nothing.
  std::optional<CheckpointId> first_choice(const Choice& choice);

  /// Reads and verifies what it needs, and throws `CorruptionError` if it cannot. It may be called
  /// again.
  using Load = std::function<void(CheckpointReader& checkpoint)>;

  struct Found {
    std::optional<CheckpointId> id;  ///< Empty if there is nothing to resume from.
    std::string run_id;
    ResumeNote note;
    bool is_rollback = false;  ///< It was asked for, and is not where the run had got to.
    bool was_rolled_back_so = false;
    bool is_explicit = false;

    // On rank 0 only.
    Provenance inheritance;
    std::optional<CheckpointId> newest;  ///< Of all that there are.
    std::optional<CheckpointId> passed;  ///< The newest that was no resume point.
    Listing listing;
  };

  /// Loads the chosen checkpoint, falling back past damaged ones to their ancestors.
  /// Rank 0 picks, and all ranks call it together.
  Found load_first_good(const Choice& choice, const Load& load);
  /// Loads the one in this subdirectory. `is_mirrored` says whether files may be fetched.
  void load_one(const std::string& name, bool is_mirrored, const Load& load);

  /// The checkpoint that was last tried, if its manifest could be read.
  std::unique_ptr<CheckpointReader> stored;
  /// Whether a load may do without a damaged shared file, where live tensors have its content.
  bool loads_in_place = false;
  /// Whether shared files are fetched into the directory, so that later saves can link to them.
  bool keeps_shared_files = false;

 private:
  void fill_in(Entry& entry);
  void drop_continuous_saves(std::vector<Entry>& entries);
  void check_nothing_found(const Choice& choice, const ResumeSelector& selector) const;
  void abandon_fragments(Lineage& lineage, bool starts_afresh) const;
  void keep_note(const Entry& entry) const;
  void keep_metrics(const CheckpointId& id) const;

  RunDirectory& run_;
  Store* mirror_;
  RankGroup& ranks_;
  StorageTopology topology_;
  std::unique_ptr<FileSystem> ranged_files_;  ///< For `stored`.
  Listing listing_;
  std::map<std::string, std::string> damaged_notes_;  ///< By checkpoint, what is wrong.
};

}  // namespace dlrt
