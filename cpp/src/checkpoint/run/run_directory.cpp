#include "checkpoint/run/run_directory.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/format/file_names.h"
#include "checkpoint/format/manifest.h"
#include "storage/scratch.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr Pattern scratch_file{".generation-", ".tmp"};
constexpr Pattern follower_scratch_file{".generation-", ".status.tmp"};
constexpr Pattern unfinished_directory{".", ".tmp"};
constexpr Pattern retired_directory{".", ".retired"};
constexpr Pattern remains_directory{"", ".pruned"};

}  // namespace

RunDirectory::RunDirectory(std::shared_ptr<FileSystem> disk, const Path& path)
    : disk_(std::move(disk)), path_(absolute_directory(path)) {}

std::vector<DirectoryEntry> RunDirectory::listing() const {
  try {
    return disk_->list(path_);
  } catch (const std::system_error& error) {
    fail<CheckpointError>("cannot list {}. It must be a readable directory.", error.what());
  }
}

std::vector<CheckpointId> RunDirectory::list() const {
  std::vector<CheckpointId> ids;
  for (const DirectoryEntry& entry : listing()) {
    if (const auto id = CheckpointId::parse(entry.name)) ids.push_back(*id);
  }
  std::ranges::sort(ids, &CheckpointId::newer_than);
  return ids;
}

std::set<std::string> RunDirectory::names() const {
  std::set<std::string> names;
  for (DirectoryEntry& entry : listing()) names.insert(std::move(entry.name));
  return names;
}

bool RunDirectory::is_partial(const CheckpointId& id) const {
  return disk_->status(path_ / id.name() / partial_name).has_value();
}

RunDirectory::Known& RunDirectory::known(const CheckpointId& id) {
  Known& known = known_[id.name()];
  if (known.metrics) return known;
  const Path file = path_ / metrics_file.of(id);
  try {
    if (disk_->exists(file)) {
      known.metrics = decode_metrics(read_text(*disk_, file, max_metrics_bytes));
    }
  } catch (const std::exception& error) {
    warn(
        "cannot read {} ({:.200}). Its checkpoint will not be pruned, in case it has the best "
        "metric.",
        file.string(), error.what());
    known.metrics.emplace();
    known.held = true;
  }
  return known;
}

std::shared_ptr<const ResumeNote> RunDirectory::read_note(const CheckpointId& id) const {
  const Path file = path_ / note_file.of(id);
  if (!disk_->exists(file)) return nullptr;
  try {
    return std::make_shared<ResumeNote>(decode_note(read_text(*disk_, file, max_manifest_bytes)));
  } catch (const std::system_error& error) {
    throw_unreadable(error, file);
  } catch (const CorruptionError& error) {
    fail<CorruptionError>("{}: {}", file.string(), error.what());
  }
}

std::vector<Entry> RunDirectory::entries() {
  std::set<std::string> there;
  for (const DirectoryEntry& entry : listing()) {
    if (entry.is_link) known_[entry.name].held = true;
    there.insert(entry.name);
  }
  std::vector<Entry> entries;
  for (const CheckpointId& id : list()) {
    Known& facts = known(id);
    try {
      if (!facts.description && !facts.damaged) {
        facts.description = describe(load_manifest(*disk_, path_ / id.name()));
      }
      if (!facts.note && there.contains(note_file.of(id))) facts.note = read_note(id);
    } catch (const CorruptionError&) {
      facts.damaged = true;
    }
    entries.push_back({.id = id,
                       .metrics = facts.metrics.value_or(Metrics{}),
                       .description = facts.description,
                       .note = facts.note,
                       .damaged = facts.damaged,
                       .held = facts.held,
                       .fragment = id.generation != generation_ && is_partial(id)});
    read_markers(entries.back(), [&](const std::string& name) { return there.contains(name); });
  }
  return entries;
}

void RunDirectory::mark_damaged(const CheckpointId& id) {
  known_[id.name()].damaged = true;
}

int64_t RunDirectory::newest_generation() const {
  int64_t newest = 0;
  // Checkpoints count too, since a copy of a run may lack its hidden files.
  for (const DirectoryEntry& entry : listing()) {
    newest = std::max({newest, claim_file.generation_in(entry.name),
                       CheckpointId::parse(entry.name).value_or(CheckpointId{}).generation});
  }
  return newest;
}

bool RunDirectory::claim(int64_t generation) {
  make_directories(*disk_, path_);
  require_rename(*disk_, path_);
  try {
    disk_->create(path_ / claim_file.of(generation), Access::Cached);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::file_exists) return false;
    throw;
  }
  generation_ = generation;
  for (const DirectoryEntry& entry : listing()) {
    if (is_scratch(entry.name) && !entry.is_link) remove_tree(*disk_, path_ / entry.name);
  }
  return true;
}

void RunDirectory::mark(const std::string& name) const {
  try {
    disk_->create(path_ / name, Access::Cached);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::file_exists) throw;
  }
}

void RunDirectory::set_id(const std::string& id) const {
  mark(run_id_file.around(id));
  for (const std::string& name : names()) {
    const std::string_view other = run_id_file.middle(name);
    if (is_token(other) && other != id) disk_->remove(path_ / name);
  }
}

void RunDirectory::sign_claim(const std::string& token) {
  replace(claim_file.of(generation_), token);
}

bool RunDirectory::shows_claim(int64_t generation, const std::string& token) const {
  const std::string name = claim_file.of(generation);
  return shows(name) && read_text(*disk_, path_ / name, max_metrics_bytes) == token;
}

void RunDirectory::follow(int64_t generation) {
  generation_ = generation;
  follows_ = true;
}

bool RunDirectory::shows(const std::string& name) const {
  return std::ranges::count(listing(), name, &DirectoryEntry::name) > 0;
}

void RunDirectory::check_claim() const {
  if (const int64_t newest = newest_generation(); newest > generation_) {
    fail<CheckpointError>(
        "another job has taken over {} (that job is generation {}, and this job is {}), so this "
        "job must stop. Give each run its own directory.",
        path_.string(), newest, generation_);
  }
}

Path RunDirectory::begin(const CheckpointId& id) {
  if (!follows_) check_claim();
  Path directory = path_ / unfinished_directory.of(id);
  disk_->make_directory(directory);
  return directory;
}

void RunDirectory::commit(const CheckpointId& id, std::shared_ptr<const Description> description) {
  const Path directory = path_ / unfinished_directory.of(id);
  disk_->sync_directory(directory);
  check_claim();
  disk_->rename(directory, path_ / id.name());
  disk_->sync_directory(path_);
  known_[id.name()] = {.metrics = Metrics{}, .description = std::move(description)};
}

bool RunDirectory::holds(const CheckpointId& id) const {
  return disk_->exists(path_ / id.name()) || disk_->exists(path_ / unfinished_directory.of(id));
}

void RunDirectory::replace(const std::string& name, std::string_view text) {
  check_claim();
  const Path scratch = path_ / (follows_ ? follower_scratch_file : scratch_file).of(generation_);
  disk_->remove(scratch);
  write_text(*disk_, scratch, text);
  disk_->rename(scratch, path_ / name);
  disk_->sync_directory(path_);
}

bool RunDirectory::record(const CheckpointId& id, const Metrics& metrics) {
  if (!disk_->exists(path_ / id.name())) return false;
  Metrics merged = metrics;
  merged.merge(known(id).metrics.value_or(Metrics{}));
  replace(metrics_file.of(id), encode_metrics(merged));
  known(id).metrics = std::move(merged);
  return true;
}

void RunDirectory::write_note(const CheckpointId& id, const ResumeNote& note) {
  if (note.says_nothing() && !disk_->exists(path_ / note_file.of(id))) return;
  replace(note_file.of(id), encode_note(note));
  known_[id.name()].note.reset();
}

void RunDirectory::write_status(std::string_view status, int64_t step, const std::string& mirror) {
  nlohmann::json content{{"status", status}, {"step", step}};
  if (!mirror.empty()) content["mirror"] = mirror;
  replace(status_name,
          content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

std::string RunDirectory::status_field(const char* key) const {
  if (!disk_->status(path_ / status_name)) return "";
  const auto status =
      nlohmann::json::parse(read_text(*disk_, path_ / status_name, max_metrics_bytes), nullptr,
                            /*allow_exceptions=*/false);
  return status.contains(key) && status[key].is_string() ? status[key].get<std::string>() : "";
}

void RunDirectory::retire(const std::vector<CheckpointId>& ids) {
  if (ids.empty()) return;
  check_claim();
  for (const CheckpointId& id : ids) {
    disk_->rename(path_ / id.name(), path_ / retired_directory.of(id));
    known_.erase(id.name());
  }
  // Else a power cut could bring a name back without the files that were deleted under it.
  disk_->sync_directory(path_);
}

void RunDirectory::delete_retired(const Path& directory, const CheckpointId& id) {
  // A restore may have fetched it again since a job that was killed retired it.
  if (!disk_->exists(path_ / id.name())) {
    for (const Pattern& sidecar : sidecar_files) {
      if (disk_->status(path_ / sidecar.of(id))) disk_->remove(path_ / sidecar.of(id));
    }
  }
  try {
    for (const char* marker : {partial_name, uploaded_name}) {
      if (disk_->status(directory / marker)) disk_->remove(directory / marker);
    }
    for (const std::string& file : files_of(load_manifest(*disk_, directory))) {
      disk_->remove(directory / Path(file).filename());
    }
    disk_->remove(directory / manifest_name);
  } catch (const CheckpointError&) {
    // With no manifest to say which files are dlrt's, all of them stay.
    if (!disk_->exists(directory)) return;
  }
  if (disk_->list(directory).empty()) {
    disk_->remove(directory);
  } else {
    disk_->rename(directory, path_ / remains_directory.of(id));
  }
}

void RunDirectory::sweep() {
  if (follows_) return;
  const auto is_earlier = [&](int64_t other) { return other > 0 && other < generation_; };
  for (const DirectoryEntry& entry : listing()) {
    if (entry.is_link) continue;
    const Path path = path_ / entry.name;
    try {
      if (const auto retired = retired_directory.id_in(entry.name)) {
        if (retired->generation <= generation_) delete_retired(path, *retired);
      } else if (const auto unfinished = unfinished_directory.id_in(entry.name)) {
        if (std::tie(unfinished->generation, unfinished->sequence) >
            std::tie(generation_, settled_))
          continue;
        if (disk_->status(path_ / note_file.of(*unfinished)))
          disk_->remove(path_ / note_file.of(*unfinished));
        for (const DirectoryEntry& file : disk_->list(path)) disk_->remove(path / file.name);
        disk_->remove(path);
      } else if (is_earlier(claim_file.generation_in(entry.name)) ||
                 is_earlier(scratch_file.generation_in(entry.name)) ||
                 is_earlier(follower_scratch_file.generation_in(entry.name))) {
        disk_->remove(path);
      }
    } catch (const std::system_error& error) {
      warn("cannot delete {}. It is safe to delete by hand.", error.what());
    }
  }
}

}  // namespace dlrt
