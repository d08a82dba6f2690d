#include "checkpoint/mirror/listing.h"

#include <algorithm>
#include <set>

#include "checkpoint/format/file_names.h"
#include "storage/scratch.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// A key's directory, which may be empty, and its name there.
std::pair<std::string, std::string> split_key(const std::string& key) {
  const size_t slash = key.rfind('/');
  return {key.substr(0, slash == std::string::npos ? 0 : slash), key.substr(slash + 1)};
}

bool is_run_folder(const std::string& folder) {
  return folder == blobs_name || CheckpointId::parse(folder) ||
         folder.substr(0, folder.find('/')) == user_files_name;
}

}  // namespace

std::string key_of(const CheckpointId& id, const std::string& file) {
  return fmt::format("{}/{}", is_shared(file) ? blobs_name : id.name(), split_key(file).second);
}

bool is_run_key(const std::string& key) {
  const auto [directory, name] = split_key(key);
  return directory.empty() ? is_scratch(name) || name == meter_log_name : is_run_folder(directory);
}

Summary summary_of(const CheckpointId& id, const Manifest& manifest) {
  Summary summary;
  summary.entry = {.id = id, .description = describe(manifest)};
  summary.files = files_of(manifest);
  for (const FileRecord& file : manifest.files) summary.bytes[file.path] = file.bytes;
  return summary;
}

std::vector<CheckpointId> Listing::checkpoints() const {
  std::vector<CheckpointId> ids;
  for (const auto& [key, status] : objects) {
    const auto [directory, name] = split_key(key);
    const auto id = name == manifest_name ? CheckpointId::parse(directory) : std::nullopt;
    if (id) ids.push_back(*id);
  }
  std::ranges::sort(ids, &CheckpointId::newer_than);
  return ids;
}

int64_t Listing::newest_generation() const {
  const std::vector<CheckpointId> ids = checkpoints();
  int64_t newest = ids.empty() ? 0 : ids.front().generation;
  for (const auto& [key, status] : objects)
    newest = std::max(newest, claim_file.generation_in(key));
  return newest;
}

void Listing::summarize(Store& store, Summaries& summaries, std::vector<CheckpointId> ids,
                        bool manifests, const std::stop_token& stop) const {
  std::erase_if(ids, [&](const CheckpointId& id) { return summaries.contains(id.name()); });
  Keys keys;
  for (const CheckpointId& id : ids) {
    if (manifests) keys.push_back(key_of(id, manifest_name));
    for (const std::string& key : {metrics_file.of(id), note_file.of(id)}) {
      if (objects.contains(key)) keys.push_back(key);
    }
  }
  std::erase_if(keys, [&](const auto& key) { return objects.at(key).bytes > max_manifest_bytes; });
  std::map<std::string, std::string> texts = store.read(keys, stop);

  for (const CheckpointId& id : ids) {
    Summary summary;
    summary.entry.id = id;
    try {
      if (manifests) {
        const Manifest manifest = decode_manifest(texts[key_of(id, manifest_name)]);
        summary = summary_of(id, manifest);
      }
      if (objects.contains(note_file.of(id))) {
        summary.entry.note = std::make_shared<ResumeNote>(decode_note(texts[note_file.of(id)]));
      }
    } catch (const CorruptionError&) {
      summary.entry.damaged = true;
    }
    try {
      if (objects.contains(metrics_file.of(id))) {
        summary.entry.metrics = decode_metrics(texts[metrics_file.of(id)]);
      }
    } catch (const std::exception&) {
      warn("cannot read {}/{}. Its checkpoint will not be pruned, in case it has the best metric.",
           store.location, metrics_file.of(id));
      summary.entry.held = true;
    }
    summaries[id.name()] = std::move(summary);
  }
}

std::vector<Entry> Listing::entries(const Summaries& summaries) const {
  std::vector<Entry> entries;
  for (const CheckpointId& id : checkpoints()) {
    const auto known = summaries.find(id.name());
    entries.push_back(known != summaries.end() ? known->second.entry : Entry{id});
    read_markers(entries.back(), [&](const std::string& key) { return objects.contains(key); });
  }
  return entries;
}

Keys Listing::garbage(const Summaries& summaries, std::span<const CheckpointId> doomed) const {
  std::set<std::string> survivors;
  std::set<std::string> needed;
  std::set<std::string> listed;
  bool needs_unknown_files = false;
  for (const CheckpointId& id : checkpoints()) {
    const bool survives = std::ranges::count(doomed, id) == 0;
    if (survives) survivors.insert(id.name());
    // Its manifest may be whole on some disk, or may only have been out of reach.
    if (survives && !summaries.at(id.name()).entry.description) needs_unknown_files = true;
    for (const std::string& file : summaries.at(id.name()).files) {
      (survives ? needed : listed).insert(key_of(id, file));
    }
  }

  Keys keys;
  Keys markers;  // Last, so that what an interrupted deletion leaves can still be told.
  for (const auto& [key, status] : objects) {
    const auto [directory, name] = split_key(key);
    const auto id = directory.empty() ? owner_of_sidecar(name) : CheckpointId::parse(directory);
    if (!id && !directory.empty() && directory != blobs_name) continue;
    bool goes = is_scratch(name);
    if (directory == blobs_name) {
      goes = goes || (is_shared(name) && !needed.contains(key) && !needs_unknown_files);
    } else if (id && !survivors.contains(id->name()) && name != manifest_name) {
      const bool has_no_list = !has(*id) || !summaries.at(id->name()).entry.description;
      goes = goes || directory.empty() || name == uploaded_name || listed.contains(key) ||
             (has_no_list && objects.contains(key_of(*id, uploaded_name)));
    }
    if (goes) (name == uploaded_name ? markers : keys).push_back(key);
  }
  keys.insert(keys.end(), markers.begin(), markers.end());
  return keys;
}

std::unique_ptr<Store> open_store(const std::string& location, std::shared_ptr<FileSystem> disk) {
  if (is_url(location)) return store_for_url(location);
  return directory_store(std::move(disk), location, is_run_folder);
}

Listing list_store(Store& store, const std::stop_token& stop) {
  try {
    return {store.list(stop)};
  } catch (const std::exception& error) {
    fail<CheckpointError>("cannot list {}: {}", store.location, error.what());
  }
}

}  // namespace dlrt
