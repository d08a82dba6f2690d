#include "checkpoint/run_directory.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/manifest.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr const char* status_name = "status.json";
constexpr size_t max_metrics_bytes = size_t{16} << 20;

/// A family of names: `prefix`, then a checkpoint's name or a generation, then `suffix`.
struct Pattern {
  std::string_view prefix;
  std::string_view suffix;

  std::string of(const CheckpointId& id) const { return around(id.name()); }
  std::string of(int64_t generation) const { return around(std::to_string(generation)); }

  std::optional<CheckpointId> id_in(std::string_view name) const {
    return CheckpointId::parse(middle(name));
  }

  /// 0 if the name is not of this family.
  int64_t generation_in(std::string_view name) const {
    const std::string_view digits = middle(name);
    int64_t generation = 0;
    std::from_chars(digits.begin(), digits.end(), generation);
    return generation > 0 && generation < max_step && of(generation) == name ? generation : 0;
  }

 private:
  std::string around(std::string_view text) const {
    return fmt::format("{}{}{}", prefix, text, suffix);
  }

  std::string_view middle(std::string_view name) const {
    if (!name.starts_with(prefix)) return {};
    name.remove_prefix(prefix.size());
    return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : "";
  }
};

constexpr Pattern claim_file{".generation-", ""};
constexpr Pattern scratch_file{".generation-", ".tmp"};
constexpr Pattern follower_scratch_file{".generation-", ".status.tmp"};
constexpr Pattern metrics_file{"", ".metrics.json"};
constexpr Pattern unfinished_directory{".", ".tmp"};
constexpr Pattern retired_directory{".", ".retired"};
constexpr Pattern remains_directory{"", ".pruned"};

Path absolute_directory(const Path& path) {
  require(!path.empty(), "the checkpoint directory is an empty path");
  Path absolute = std::filesystem::absolute(path);
  while (!absolute.has_filename() && absolute.has_relative_path()) {
    absolute = absolute.parent_path();
  }
  return absolute;
}

/// JSON has no NaN or infinity, so those are strings.
std::string encode_metrics(const Metrics& metrics) {
  nlohmann::json result = nlohmann::json::object();
  for (const auto& [name, value] : metrics) {
    result[name] =
        std::isfinite(value) ? nlohmann::json(value) : nlohmann::json(fmt::to_string(value));
  }
  return result.dump() + "\n";
}

Metrics decode_metrics(std::string_view text) {
  const auto parsed = nlohmann::json::parse(text);
  Metrics metrics;
  for (const auto& [name, value] : parsed.get_ref<const nlohmann::json::object_t&>()) {
    metrics[name] = value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
  }
  return metrics;
}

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

std::vector<int64_t> RunDirectory::steps() const {
  std::set<int64_t> steps;
  for (const CheckpointId& id : list()) steps.insert(id.step);
  return {steps.begin(), steps.end()};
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
    warn("cannot read {} ({:.200}). Its checkpoint may be the best, so it will not be pruned.",
         file.string(), error.what());
    known.metrics.emplace();
    known.pinned = true;
  }
  return known;
}

std::vector<Entry> RunDirectory::entries() {
  for (const DirectoryEntry& entry : listing()) {
    if (entry.is_link) known_[entry.name].pinned = true;
  }
  std::vector<Entry> entries;
  bool has_finite = false;
  for (const CheckpointId& id : list()) {
    Known& facts = known(id);
    if (!has_finite && !facts.finite) {
      try {
        facts.finite = load_manifest(*disk_, path_ / id.name()).nonfinite.empty();
      } catch (const Damage&) {
        facts.finite = false;
        facts.damaged = true;
      }
    }
    const bool finite = !has_finite && !facts.damaged && facts.finite.value_or(false);
    has_finite = has_finite || finite;
    entries.push_back({id, facts.metrics.value_or(Metrics{}), finite, facts.damaged, facts.pinned});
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

int64_t RunDirectory::claim() {
  make_directories(*disk_, path_);
  for (int64_t next = newest_generation() + 1; generation_ == 0; ++next) {
    try {
      disk_->create(path_ / claim_file.of(next), Access::Cached);
      generation_ = next;
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::file_exists) throw;
    }
  }
  return generation_;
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
        "another job has taken over {} (it is generation {}, and this job is {}), so this job "
        "must stop. Give each run its own directory.",
        path_.string(), newest, generation_);
  }
}

Path RunDirectory::begin(const CheckpointId& id) {
  if (!follows_) check_claim();
  Path directory = path_ / unfinished_directory.of(id);
  disk_->make_directory(directory);
  return directory;
}

void RunDirectory::commit(const CheckpointId& id, bool finite) {
  const Path directory = path_ / unfinished_directory.of(id);
  disk_->sync_directory(directory);
  check_claim();
  disk_->rename(directory, path_ / id.name());
  disk_->sync_directory(path_);
  known_[id.name()] = {.metrics = Metrics{}, .finite = finite};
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

void RunDirectory::write_status(std::string_view status, int64_t step) {
  replace(status_name, nlohmann::json{{"status", status}, {"step", step}}.dump() + "\n");
}

bool RunDirectory::is_unfinished_at(int64_t step) const {
  const std::vector<CheckpointId> ids = list();
  return !ids.empty() && ids.front().step == step && disk_->exists(path_ / status_name) &&
         read_text(*disk_, path_ / status_name, max_metrics_bytes).find("finished") ==
             std::string::npos;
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
  disk_->remove(path_ / metrics_file.of(id));
  try {
    const Manifest manifest = load_manifest(*disk_, directory);
    const auto remove = [&](const std::string& file) {
      if (!file.starts_with("blobs/")) disk_->remove(directory / file);
    };
    std::ranges::for_each(manifest.files, remove, &FileRecord::path);
    for (size_t rank = 0; rank < manifest.parts.size(); ++rank) {
      std::ranges::for_each(manifest.parts[rank].files, remove);
      remove(part_name(rank));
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
