#include "checkpoint/save/standalone_directory.h"

#include <algorithm>

#include "checkpoint/format/manifest.h"
#include "storage/scratch.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt {

StandaloneDirectory::StandaloneDirectory(FileSystem& disk, Path path)
    : disk_(disk),
      path_(std::move(path)),
      prefix_(fmt::format(".dlrt-save-{:.16}-", hash_of(path_.filename().string()))) {}

Path StandaloneDirectory::readable_path() const {
  return !disk_.exists(path_) && disk_.exists(set_aside_path()) ? set_aside_path() : path_;
}

std::string StandaloneDirectory::fresh_name() const {
  return prefix_ + random_token();
}

void StandaloneDirectory::require_replaceable() const {
  const auto refuse = [&](std::string_view why) {
    fail<CheckpointError>("cannot save to {}: {}. Nothing was changed. Choose another path.",
                          path_.string(), why);
  };
  if (CheckpointId::parse(path_.filename().string()))
    refuse("this form of name is reserved for a CheckpointManager's checkpoints");
  if (disk_.status(path_)) refuse("it is a file, and a checkpoint is a directory");
  if (std::error_code absent; std::filesystem::equivalent(path_, ".", absent))
    refuse("it is the working directory");
  const std::vector<DirectoryEntry> entries = disk_.list(path_);
  std::vector<std::string> own;
  if (disk_.exists(path_ / manifest_name)) {
    try {
      const Manifest manifest = load_manifest(disk_, path_);
      if (!manifest.provenance.run.empty()) refuse("it is a checkpoint of a CheckpointManager");
      own = files_of(manifest);
      own.emplace_back(manifest_name);
    } catch (const CorruptionError&) {
      refuse(
          "its manifest.json is damaged or is not dlrt's, so it is not safe to replace its files");
    }
  }
  for (const DirectoryEntry& entry : entries) {
    if (std::ranges::count(own, entry.name) == 0)
      refuse(fmt::format("it contains {}, which is not part of a dlrt checkpoint", entry.name));
  }
}

std::string StandaloneDirectory::begin() const {
  if (const Path found = readable_path(); found != path_) {
    disk_.rename(found, path_);
    disk_.sync_directory(path_.parent_path());
  }
  refuse_broken_link(disk_, path_);
  require_replaceable();
  make_directories(disk_, path_.parent_path());
  sweep();
  std::string name = fresh_name();
  disk_.make_directory(path_.parent_path() / name);
  require_rename(disk_, path_.parent_path() / name);
  std::error_code absent;
  if (const auto earlier = std::filesystem::status(path_, absent); !absent)  // It may be private.
    std::filesystem::permissions(path_.parent_path() / name, earlier.permissions(), absent);
  return name;
}

void StandaloneDirectory::commit(const std::string& name) const {
  const Path written = path_.parent_path() / name;
  disk_.sync_directory(written);
  require_replaceable();  // The user may have put a file there meanwhile.
  if (!disk_.exists(path_)) {
    disk_.rename(written, path_);
  } else if (!disk_.exchange(written, path_)) {
    disk_.rename(path_, set_aside_path());
    disk_.rename(written, path_);
  }
  disk_.sync_directory(path_.parent_path());
}

void StandaloneDirectory::sweep() const {
  for (const DirectoryEntry& entry : disk_.list(path_.parent_path())) {
    const Path stale = path_.parent_path() / entry.name;
    if (!entry.name.starts_with(prefix_) || entry.is_link || stale == readable_path()) continue;
    // Renamed first, so that another process that is writing there cannot commit what is left of
    // it.
    const Path doomed = path_.parent_path() / fresh_name();
    disk_.rename(stale, doomed);
    remove_tree(disk_, doomed);
  }
}

}  // namespace dlrt
