#include "checkpoint/mirror/user_files.h"

#include <c10/util/ScopeExit.h>
#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/format/file_names.h"
#include "storage/scratch.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// Every upload of a checkpoint lists the whole mirror.
constexpr size_t most_files = 10'000;
constexpr size_t longest_url = 1000;
/// Smaller files are read first, since a log may grow while it is being sent.
constexpr size_t largest_read_file = size_t{32} << 20;

std::string key_for(const std::string& name) {
  return fmt::format("{}/{}", user_files_name, name);
}

bool is_hidden(const Path& part) {
  return part.string().starts_with('.');
}

bool is_dlrts_own(const std::string& name) {
  return name == status_name || name == meter_log_name || name == user_files_name ||
         CheckpointId::parse(name) || CheckpointId::parse(Path(name).stem().string()) ||
         owner_of_sidecar(name);
}

bool is_plain_text(const std::string& name) {
  const std::string quoted =
      nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::ignore);
  return nlohmann::json::parse(quoted) == name &&
         std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
}

/// A checkout, a home or a working directory holds much that has nothing to do with the run.
bool is_workspace(FileSystem& disk, const Path& directory) {
  const auto contains = [&](const Path& other) {
    std::error_code unknown;
    const Path way = std::filesystem::relative(other, directory, unknown);
    return !way.empty() && *way.begin() != "..";
  };
  const char* home = std::getenv("HOME");
  return disk.exists(directory / ".git") || contains(".") ||
         (home != nullptr && *home != '\0' && contains(home));
}

/// The generation of the last job that trained on this disk, or 0. Checkpoints do not tell, since a
/// restore fetches those of other disks.
int64_t last_job_on(const RunDirectory& run) {
  int64_t last = 0;
  for (const std::string& name : run.names()) last = std::max(last, claim_file.generation_in(name));
  return last;
}

}  // namespace

bool UserFiles::is_wanted(const std::string& top_name) const {
  const auto matches = [&](const std::string& pattern) {
    return pattern == top_name || fnmatch(pattern.c_str(), top_name.c_str(), 0) == 0;
  };
  return !is_dlrts_own(top_name) && (!only_ || std::ranges::any_of(*only_, matches));
}

void UserFiles::skip(const std::string& name, std::string_view why) {
  if (skipped_.insert(name).second)
    warn("{} is not copied to {}: {}.", (run_.path() / name).string(), store_.location, why);
}

void UserFiles::scan(const std::string& folder, Objects& found) {
  FileSystem& disk = run_.disk();
  const std::vector<DirectoryEntry> entries = disk.list(run_.path() / folder);
  const auto is_claim = [](const auto& each) { return claim_file.generation_in(each.name) > 0; };
  if (!folder.empty() && std::ranges::any_of(entries, is_claim)) return;  // It is another run.
  for (const DirectoryEntry& entry : entries) {
    if (found.size() > most_files) return;
    if (entry.is_link || is_hidden(entry.name) || (folder.empty() && !is_wanted(entry.name)))
      continue;
    const std::string name = Path(folder) / entry.name;
    if (!is_plain_text(name) || store_.location.size() + key_for(name).size() > longest_url) {
      skip(name, "its path is too long, or is not plain UTF-8 text");
      continue;
    }
    try {
      if (const auto status = disk.status(run_.path() / name)) {
        found[name] = *status;
      } else {
        scan(name, found);
      }
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::not_a_directory) skip(name, error.code().message());
    }
  }
}

UserFiles::Changes UserFiles::find_changes(const Listing& listing) {
  if (!only_ && is_workspace(run_.disk(), run_.path())) {
    if (skipped_.insert("").second) {
      log_info(
          "only checkpoints are mirrored from {}, which is a working or a home directory or a "
          "checkout. To add other files, name them in mirror_files=.",
          run_.path().string());
    }
    return {};
  }
  Objects found;
  scan("", found);
  if (found.size() > most_files) {
    skip("*", fmt::format("there are more than {} files. Name those that matter in mirror_files=",
                          most_files));
    return {};
  }
  Changes changes;
  for (const auto& [name, here] : found) {
    const auto there = listing.objects.find(key_for(name));
    if (there != listing.objects.end() && there->second.bytes == here.bytes &&
        there->second.modified >= here.modified)
      uploaded_.try_emplace(name, here);
    const auto known = uploaded_.find(name);
    if (known == uploaded_.end() || known->second != here) changes.changed[name] = here;
  }
  // A directory that has been deleted or unmounted says nothing of its files.
  if (last_job_on(run_) == 0) return changes;
  for (const auto& [name, status] : uploaded_) {
    if (!found.contains(name) && !run_.disk().status(run_.path() / name))
      changes.deleted.push_back(name);
  }
  return changes;
}

void UserFiles::upload(const Objects& changed, const std::stop_token& stop) {
  std::vector<Upload> batch;
  Objects sent;
  size_t bytes = 0;
  const auto flush = [&] {
    if (!batch.empty()) store_.put(std::exchange(batch, {}), stop);
    for (const auto& [name, status] : std::exchange(sent, {})) uploaded_[name] = status;
    bytes = 0;
  };
  for (const auto& [name, status] : changed) {
    const Path file = run_.path() / name;
    try {
      if (status.bytes <= largest_read_file) {
        batch.push_back({.key = key_for(name), .text = read_text(run_.disk(), file, SIZE_MAX)});
      } else {
        run_.disk().open(file, Access::Cached);
        batch.push_back({.key = key_for(name), .file = file});
      }
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_such_file_or_directory) skip(name, error.code().message());
      continue;
    }
    sent[name] = status;
    bytes += status.bytes;
    if (bytes > largest_read_file) flush();
  }
  flush();
}

void UserFiles::remove(const Keys& deleted, const std::stop_token& stop) {
  Keys keys;
  std::ranges::transform(deleted, std::back_inserter(keys), key_for);
  store_.remove(keys, stop);
  for (const std::string& name : deleted) uploaded_.erase(name);
}

void UserFiles::fetch(const Listing& listing) {
  FileSystem& disk = run_.disk();
  const bool is_behind = last_job_on(run_) < listing.newest_generation();
  const std::string prefix = key_for("");
  Keys keys;
  for (const auto& [key, there] : listing.objects) {
    if (!key.starts_with(prefix) || key.ends_with('/')) continue;
    // That keeps out ".." too.
    const Path name = key.substr(prefix.size());
    if (name.is_absolute() || std::ranges::any_of(name, is_hidden) || !is_wanted(*name.begin()))
      continue;
    const auto here = disk.status(run_.path() / name);
    if (here ? is_behind && (here->bytes != there.bytes || here->modified < there.modified)
             : !disk.exists(run_.path() / name))
      keys.push_back(key);
  }
  if (keys.empty()) return;

  const Path scratch = run_.path() / scratch_name();
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code left_to_the_next_sweep;
    std::filesystem::remove_all(scratch, left_to_the_next_sweep);
  });
  try {
    store_.get(keys, scratch);
    for (const std::string& key : keys) {
      if (disk.exists(scratch / key))
        install(scratch / key, key.substr(prefix.size()), listing.objects.at(key),
                listing.newest_generation());
    }
  } catch (const std::exception& error) {
    fail<CheckpointError>("cannot bring the run's other files back from {}: {}", store_.location,
                          error.what());
  }
}

/// Of two versions that differ in size, the older is kept beside the newer. The script may have
/// begun its log again before it restored.
void UserFiles::install(const Path& download, const std::string& name, const FileStatus& there,
                        int64_t generation) {
  FileSystem& disk = run_.disk();
  Path target = run_.path() / name;
  const auto version = [&](int64_t job) { return fmt::format("{}.job-{}", target.string(), job); };
  disk.open(download, Access::Cached)->sync();
  // So that it counts as uploaded.
  const std::chrono::sys_time<std::chrono::nanoseconds> modified(
      std::chrono::nanoseconds{there.modified});
  std::filesystem::last_write_time(download, std::chrono::file_clock::from_sys(modified));
  make_directories(disk, target.parent_path());
  if (const auto here = disk.status(target); here && here->bytes != there.bytes) {
    if (last_job_on(run_) > 0 && here->modified < there.modified) {
      disk.rename(target, version(last_job_on(run_)));
    } else {
      target = version(generation);
    }
  }
  disk.rename(download, target);
}

}  // namespace dlrt
