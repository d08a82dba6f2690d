#pragma once

#include <map>
#include <span>

#include "checkpoint/run/retention.h"
#include "storage/stores.h"

namespace dlrt {

/// Where a mirror has one of a checkpoint's files.
std::string key_of(const CheckpointId& id, const std::string& file);

/// Whether dlrt could have put it in a run's mirror, and not in a folder below that.
bool is_run_key(const std::string& key);

/// What a checkpoint's manifest and sidecars say, as far as retention and a listing care.
struct Summary {
  Entry entry;
  std::vector<std::string> files;       ///< None if the manifest is damaged.
  std::map<std::string, size_t> bytes;  ///< Of those files, where the manifest says.
};
Summary summary_of(const CheckpointId& id, const Manifest& manifest);
using Summaries = std::map<std::string, Summary>;  ///< By the checkpoint's name.

/// A store's listing, read as a run. Only `summarize` does any I/O.
struct Listing {
  Objects objects;

  /// A checkpoint counts from the moment that its manifest is there.
  bool has(const CheckpointId& id) const { return objects.contains(key_of(id, manifest_name)); }
  std::vector<CheckpointId> checkpoints() const;  ///< Newest first.
  int64_t newest_generation() const;

  /// Reads those of `ids` that `summaries` lacks. Without `manifests`, only their sidecars.
  void summarize(Store& store, Summaries& summaries, std::vector<CheckpointId> ids, bool manifests,
                 const std::stop_token& stop) const;

  /// Newest first, with their markers, and with what `summaries` has of them.
  std::vector<Entry> entries(const Summaries& summaries) const;

  /// What can go once the manifests of `doomed` have: their files, unfinished uploads, and shared
  /// files that no other checkpoint lists. Nothing that dlrt did not make. Needs every summary.
  Keys garbage(const Summaries& summaries, std::span<const CheckpointId> doomed) const;
};

/// The store that holds a run: in a directory of `disk`, or at a URL. It touches nothing.
std::unique_ptr<Store> open_store(const std::string& location, std::shared_ptr<FileSystem> disk);

/// Lists a store, or throws a `CheckpointError` that says why not.
Listing list_store(Store& store, const std::stop_token& stop = {});

}  // namespace dlrt
