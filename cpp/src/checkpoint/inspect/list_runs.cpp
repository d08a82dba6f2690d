#include "checkpoint/inspect/inspect.h"

#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "support/report.h"

namespace dlrt {
namespace {

bool marks_a_run(const std::string& name) {
  return CheckpointId::parse(name) || claim_file.generation_in(name) > 0;
}

/// By each run's path below the root, its objects.
using Runs = std::map<Path, Listing>;

void find_runs(const Path& root, const Path& below, int depth, Runs& runs) {
  const std::shared_ptr<FileSystem> disk = local_file_system();
  try {
    if (disk->status(root / below)) return;
    const std::vector<DirectoryEntry> entries = disk->list(root / below);
    const auto marks = [](const DirectoryEntry& each) {
      return marks_a_run(each.name) || each.name == manifest_name;
    };
    if (std::ranges::any_of(entries, marks))
      runs[below] = list_store(*open_store(root / below, disk));
    for (const DirectoryEntry& entry : entries) {
      if (depth < max_run_depth && !entry.name.starts_with('.') && !marks(entry))
        find_runs(root, below / entry.name, depth + 1, runs);
    }
  } catch (const std::runtime_error& error) {
    if (depth == 0) fail<CheckpointError>("cannot list {}", error.what());
    warn("skipped {}", error.what());
  }
}

Runs group_by_run(const Objects& objects) {
  Runs runs;
  for (const auto& [key, status] : objects) {
    const Path folder = Path(key).parent_path();
    const std::string name = Path(key).filename();
    if (name == manifest_name || marks_a_run(name))
      runs[CheckpointId::parse(folder.filename().string()) ? folder.parent_path() : folder];
  }
  for (auto& [path, listing] : runs) {
    const std::string prefix = path.empty() ? "" : path.string() + "/";
    for (auto each = objects.lower_bound(prefix);
         each != objects.end() && each->first.starts_with(prefix); ++each)
      listing.objects.emplace(each->first.substr(prefix.size()), each->second);
  }
  return runs;
}

Value run_row(const Path& path, const Value& status, const Value& step, size_t checkpoints,
              const Objects& files) {
  size_t bytes = 0;
  int64_t modified = 0;
  for (const auto& [name, file] : files) {
    bytes += file.bytes;
    modified = std::max(modified, file.modified);
  }
  return Value::Dict{{"path", path.empty() ? "." : path.string()},
                     {"status", status},
                     {"step", step},
                     {"checkpoints", checkpoints},
                     {"bytes", bytes},
                     {"time", static_cast<double>(modified) / 1e9}};
}

Value describe_run(const Path& path, const Listing& listing, const std::string& status_text) {
  Objects files;  // A file that checkpoints share counts once.
  for (const auto& [key, file] : listing.objects) {
    const std::string folder = Path(key).parent_path();
    const std::string name = Path(key).filename();
    if (CheckpointId::parse(folder) || folder == blobs_name || key == status_name ||
        marks_a_run(key))
      files[is_shared(name) ? name : key] = file;
  }
  const nlohmann::json status = nlohmann::json::parse(status_text, nullptr, false);
  const bool has_status = status.contains("status") && status["status"].is_string();
  const std::vector<CheckpointId> ids = listing.checkpoints();
  return run_row(path, has_status ? Value(status["status"].get<std::string>()) : Value(),
                 ids.empty() ? Value() : Value(ids.front().step), ids.size(), files);
}

/// Nothing if the manifest is some other program's.
std::optional<Value> describe_single(const Path& path, const Listing& listing,
                                     const std::string& manifest_text) {
  if (!manifest_text.starts_with(envelope_start)) return std::nullopt;
  Objects files = listing.objects;
  std::erase_if(files, [](const auto& each) { return Path(each.first).has_parent_path(); });
  return run_row(path, "single checkpoint", Value(), 1, files);
}

}  // namespace

Value list_runs(const std::string& location) {
  const auto store = open_store(is_url(location) ? location : absolute_directory(location).string(),
                                local_file_system());
  Runs runs;
  if (is_url(location)) {
    runs = group_by_run(list_store(*store).objects);
  } else {
    find_runs(store->location, {}, 0, runs);
  }
  const auto is_run = [](const Listing& listing) { return listing.newest_generation() > 0; };
  Keys keys;
  for (const auto& [path, listing] : runs) {
    const char* name = is_run(listing) ? status_name : manifest_name;
    const auto file = listing.objects.find(name);
    if (file != listing.objects.end() && file->second.bytes <= max_manifest_bytes)
      keys.push_back(path / name);
  }
  std::map<std::string, std::string> texts = store->read(keys, {});
  Value::List rows;
  for (const auto& [path, listing] : runs) {
    if (is_run(listing)) {
      rows.push_back(describe_run(path, listing, texts[path / status_name]));
    } else if (auto single = describe_single(path, listing, texts[path / manifest_name])) {
      rows.push_back(*std::move(single));
    }
  }
  return rows;
}

}  // namespace dlrt
