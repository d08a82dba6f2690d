#include "checkpoint/save/dedup_index.h"

#include <algorithm>

#include "checkpoint/format/file_check.h"
#include "checkpoint/format/file_names.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr size_t least_shared_bytes = size_t{1} << 20;
constexpr size_t least_scrub_bytes = size_t{64} << 20;
constexpr size_t saves_a_scrub = 16;

std::string identity_of(const TensorRecord& tensor) {
  return fmt::format("{} {} {}", static_cast<int>(tensor.dtype), tensor.shape, tensor.name);
}

}  // namespace

bool DedupIndex::is_worth_sharing(size_t unchanged, size_t total) {
  return unchanged >= std::max(least_shared_bytes, total / 10);
}

const DedupIndex::Sighting* DedupIndex::last_seen(const TensorRecord& tensor) const {
  const auto found = tensors_.find(identity_of(tensor));
  return found != tensors_.end() ? &found->second : nullptr;
}

DedupIndex::Outlook DedupIndex::outlook(const FilePlan& file,
                                        const std::vector<TensorRecord>& tensors) const {
  if (!enabled_ || file.data_bytes < least_shared_bytes) return Outlook::Changing;
  size_t steady = 0;
  size_t unknown = 0;
  for (const Extent& extent : file.extents) {
    const Sighting* seen = last_seen(tensors[extent.item]);
    if (seen != nullptr && seen->steady) steady += extent.bytes;
    if (seen != nullptr && !seen->compared) unknown += extent.bytes;
  }
  if (is_worth_sharing(steady, file.data_bytes)) return Outlook::Steady;
  return unknown > 0 && is_worth_sharing(steady + unknown, file.data_bytes) ? Outlook::Unknown
                                                                            : Outlook::Changing;
}

DedupIndex::Match DedupIndex::match(const TensorRecord& tensor, const std::string& hash,
                                    int64_t step) const {
  const Sighting* seen = last_seen(tensor);
  if (seen == nullptr || seen->hash != hash) return Match::Differs;
  return seen->steady || step != step_ ? Match::Unchanged : Match::Repeat;
}

void DedupIndex::remember(const Path& run, const CheckpointId& id, const Manifest& own) {
  if (!enabled_) return;
  std::unordered_map<std::string, Sighting> tensors;
  std::vector<size_t> used(own.files.size());
  // A script need not count its steps, so a change also shows that training has gone on.
  std::vector<bool> trained(own.files.size(), id.step != step_);
  std::vector<const Sighting*> before;
  for (const TensorRecord& tensor : own.tensors) {
    const Sighting* seen = before.emplace_back(last_seen(tensor));
    for (const Chunk& chunk : tensor.chunks) {
      used[chunk.file] += chunk.bytes;
      if (seen != nullptr && seen->hash != chunk.hash) trained[chunk.file] = true;
    }
  }

  for (size_t index = 0; index < own.tensors.size(); ++index) {
    const TensorRecord& tensor = own.tensors[index];
    if (tensor.chunks.size() != 1) continue;
    const Chunk& chunk = tensor.chunks.front();
    Sighting now{.hash = chunk.hash, .begin = chunk.begin, .bytes = chunk.bytes};
    if (const std::string& file = own.files[chunk.file].path; is_shared(file)) {
      now.file = file;
      now.compared = now.steady = true;
    } else if (const Sighting* seen = before[index]) {
      now.compared = trained[chunk.file] || seen->compared;
      now.steady = trained[chunk.file] ? seen->hash == chunk.hash : seen->steady;
    }
    tensors.emplace(identity_of(tensor), std::move(now));
  }

  std::map<std::string, SharedFile> files;
  for (size_t index = 0; index < own.files.size(); ++index) {
    const FileRecord& record = own.files[index];
    // Once most of a file is out of date, what is left of it moves to a new one.
    if (!is_shared(record.path) || 2 * used[index] < record.bytes - record.header_bytes) continue;
    const Path path = locate(disk_, run / id.name(), record.path);
    const auto known = files_.find(record.path);
    const auto written = written_.find(record.path);
    files[record.path] = {record, path,
                          known != files_.end()       ? known->second.status
                          : written != written_.end() ? written->second
                                                      : disk_.status(path)};
  }
  written_.clear();
  step_ = id.step;
  tensors_ = std::move(tensors);
  files_ = std::move(files);
}

void DedupIndex::note_written(const Path& file) {
  written_[file.filename()] = disk_.status(file);
}

void DedupIndex::forget() {
  tensors_.clear();
  files_.clear();
}

void DedupIndex::discard(const std::string& file, std::string_view why) {
  warn(
      "{} {}, so its tensors are written again. Earlier checkpoints that use this file may not "
      "load.",
      files_.at(file).path.string(), why);
  files_.erase(file);
}

void DedupIndex::scrub(const std::atomic<bool>& hurry) {
  if (files_.empty()) return;
  using Range = std::pair<size_t, const std::string*>;  // Its length and its hash.
  std::map<std::pair<std::string, size_t>, Range> ranges;
  size_t total = 0;
  for (const auto& [name, file] : files_) {
    ranges[{name, 0}] = {file.record.header_bytes, &file.record.header_hash};
    total += file.record.bytes;
  }
  for (const auto& [identity, seen] : tensors_) {
    if (files_.contains(seen.file)) ranges[{seen.file, seen.begin}] = {seen.bytes, &seen.hash};
  }

  const size_t quota = std::max(least_scrub_bytes, total / saves_a_scrub);
  std::map<std::string, std::unique_ptr<File>> opened;
  auto next = ranges.upper_bound(scrubbed_);
  for (size_t done = 0, left = ranges.size(); left > 0 && done < quota && !hurry; --left, ++next) {
    if (next == ranges.end()) next = ranges.begin();
    const auto& [name, begin] = scrubbed_ = next->first;
    const auto& [bytes, hash] = next->second;
    if (!files_.contains(name)) continue;
    done += bytes;
    try {
      if (!opened[name]) opened[name] = disk_.open(files_[name].path, Access::Direct);
      const HashedRange range{begin, bytes, *hash};
      if (!ranges_match(*opened[name], {&range, 1}, [&] { return hurry.load(); })) {
        discard(name, "is damaged");
      }
    } catch (const std::system_error& error) {
      discard(name, fmt::format("cannot be read ({})", error.code().message()));
    }
  }
}

bool DedupIndex::link(const SharedFile& file, const Path& directory) {
  const std::string name = file.record.path;
  if (!file.status || disk_.status(file.path) != file.status) {
    discard(name, "has been changed or deleted");
    return false;
  }
  try {
    disk_.link(file.path, directory / file.path.filename());
    return true;
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code == EPERM || code == EOPNOTSUPP || code == ENOSYS) {
      warn(
          "cannot make hard links ({}), so each checkpoint is written in full. To silence this "
          "warning, pass skip_unchanged=False.",
          error.what());
      enabled_ = false;
      forget();
    } else if (code == EMLINK || code == EXDEV) {
      files_.erase(name);
    } else {
      throw;
    }
    return false;
  }
}

bool DedupIndex::reuse(size_t tensor, const Path& directory, Manifest& manifest) {
  TensorRecord& record = manifest.tensors[tensor];
  const auto seen = tensors_.find(identity_of(record));
  if (seen == tensors_.end() || !files_.contains(seen->second.file)) return false;
  const SharedFile& file = files_.at(seen->second.file);
  const auto listed = std::ranges::find(manifest.files, file.record.path, &FileRecord::path);
  const auto index = static_cast<size_t>(listed - manifest.files.begin());
  if (listed == manifest.files.end()) {
    if (!link(file, directory)) return false;
    manifest.files.push_back(file.record);
  }
  record.chunks.push_back({.file = index,
                           .begin = seen->second.begin,
                           .bytes = seen->second.bytes,
                           .offset = std::vector<int64_t>(record.shape.size()),
                           .shape = record.shape});
  return true;
}

}  // namespace dlrt
