#include "checkpoint/mirror/remote_run.h"

#include <algorithm>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/run_identity.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// A larger shared file is read back only at some uploads, and a larger log does not hold up the
/// last one.
constexpr size_t quickly_read_bytes = size_t{64} << 20;
constexpr int64_t uploads_a_reading = 16;

std::vector<Upload> sidecars_of(const Entry& entry) {
  std::vector<Upload> uploads;
  if (entry.note)
    uploads.push_back({.key = note_file.of(entry.id), .text = encode_note(*entry.note)});
  if (!entry.metrics.empty()) {
    uploads.push_back({.key = metrics_file.of(entry.id), .text = encode_metrics(entry.metrics)});
  }
  if (entry.pinned) uploads.push_back({.key = pinned_file.of(entry.id), .text = "\n"});
  return uploads;
}

/// Changes whenever the sidecars do.
std::string version_of(const Entry& entry) {
  if (!entry.note && entry.metrics.empty() && !entry.pinned) return "";
  return packed(entry.note ? entry.note->revision : -1, encode_metrics(entry.metrics),
                entry.pinned);
}

}  // namespace

void RemoteRun::begin(Listing listing, size_t helpers) {
  listing_ = std::move(listing);
  helpers_ = helpers;
}

void RemoteRun::catch_up(const std::stop_token& stop) {
  if (!claim.is_held()) claim.catch_up(stop);
  run_.mark(mirror_marker(store_));
  adopt(list_store(store_, stop));
}

void RemoteRun::adopt(Listing listing) {
  claim.check(listing);
  listing_ = std::move(listing);
}

std::vector<Entry> RemoteRun::entries() const {
  std::vector<Entry> entries = listing_.entries(summaries_);
  for (Entry& entry : entries) entry.damaged = entry.damaged || !holds(entry.id);
  return entries;
}

std::optional<CheckpointId> RemoteRun::newest() const {
  for (const Entry& entry : entries()) {
    if (!entry.damaged) return entry.id;
  }
  return std::nullopt;
}

RemoteRun::Owed RemoteRun::owed(const std::vector<Entry>& local) const {
  std::set<std::string> here;
  for (const Entry& entry : local) here.insert(entry.id.name());
  std::vector<Entry> all = local;
  for (const Entry& entry : entries()) {
    if (!here.contains(entry.id.name())) all.push_back(entry);
  }
  for (Entry& entry : all) entry.held = false;
  std::ranges::sort(all, &CheckpointId::newer_than, &Entry::id);
  const auto expired_under = [&](const Retention& policy) {
    std::set<std::string> names;
    for (const CheckpointId& id : expired(all, newest_lineage(all, nullptr), policy))
      names.insert(id.name());
    return names;
  };
  const auto replaced = expired_under(retention_);
  const auto unpinned =
      retention_.keep_last
          ? expired_under({1, retention_.keep_every, retention_.keep_best, retention_.keep_rule})
          : replaced;

  const Lineage* lineage = newest_lineage(all, nullptr);
  const auto pins = given_up_.empty()
                        ? std::set<std::string>()
                        : pinned(all, lineage != nullptr ? *lineage : Lineage{}, retention_);
  Owed owed;
  const auto resume_point = std::ranges::find_if(local, &Entry::is_resume_point);
  for (auto entry = local.begin(); entry != local.end(); ++entry) {
    const std::string name = entry->id.name();
    if (holds(entry->id) || tried_.contains(name) || replaced.contains(name)) continue;
    if (given_up_.contains(name)) {
      if (pins.contains(name)) owed.lost = entry->id;
    } else if (entry == local.begin() || entry == resume_point) {
      owed.urgent.insert(owed.urgent.begin(), *entry);
    } else {
      (unpinned.contains(name) ? owed.recent : owed.pinned).push_back(*entry);
    }
  }
  return owed;
}

std::vector<Entry> RemoteRun::unrecorded(const std::vector<Entry>& local) const {
  std::vector<Entry> wanted = local;
  std::erase_if(wanted, [&](const Entry& entry) {
    const std::string version = version_of(entry);
    const auto sent = recorded_.find(entry.id.name());
    // An upload reads the note afresh, and so may have sent a later one than `local` has yet.
    const auto known = summaries_.find(entry.id.name());
    const auto there = known != summaries_.end() ? known->second.entry.note : nullptr;
    const bool is_outdated = entry.note && there && there->revision > entry.note->revision;
    return version.empty() || !holds(entry.id) || is_outdated ||
           (sent != recorded_.end() && sent->second == version);
  });
  return wanted;
}

bool RemoteRun::lacks_shared(const std::vector<std::string>& files) const {
  return std::ranges::any_of(files, [&](const std::string& file) {
    return is_shared(file) && !listing_.objects.contains(key_of({}, file));
  });
}

void RemoteRun::add_meter_log(std::vector<Upload>& uploads) const {
  // As text, since the file grows meanwhile. No checkpoint is to fail for the sake of the log.
  try {
    const Path log = run_.path() / meter_log_name;
    const auto status = run_.disk().status(log);
    if (!status || status->bytes == log_bytes_ || (hurried && status->bytes > quickly_read_bytes))
      return;
    uploads.push_back({.key = meter_log_name, .text = read_text(run_.disk(), log, SIZE_MAX)});
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the meter warns of it.
  }
}

void RemoteRun::note_recorded(const std::vector<Entry>& entries,
                              const std::vector<Upload>& uploads) {
  for (const Upload& upload : uploads) {
    listing_.objects.try_emplace(upload.key);
    if (upload.key == meter_log_name) log_bytes_ = upload.text.size();
  }
  for (const Entry& entry : entries) {
    recorded_[entry.id.name()] = version_of(entry);
    const auto known = summaries_.find(entry.id.name());
    if (known == summaries_.end()) continue;
    if (!entry.metrics.empty()) known->second.entry.metrics = entry.metrics;
    if (entry.note) known->second.entry.note = entry.note;
  }
}

/// A file that is there counts if this job put it there. A shared one also counts if it has not
/// been written since the last manifest was, which had it checked.
SendRequest RemoteRun::request_for(const CheckpointId& id, const Keys& files) const {
  int64_t last_manifest = -1;
  for (const CheckpointId& each : listing_.checkpoints()) {
    last_manifest =
        std::max(last_manifest, listing_.objects.at(key_of(each, manifest_name)).modified);
  }
  SendRequest request{id};
  for (const std::string& file : files) {
    const std::string key = key_of(id, file);
    const auto there = listing_.objects.find(key);
    const bool is_missing = there == listing_.objects.end() || broken_.contains(key);
    if (!is_missing && sent_.contains(key)) continue;
    if (is_missing || (is_shared(file) ? there->second.modified > last_manifest
                                       : id.generation != claim.writer().generation)) {
      request.lacking.push_back(file);
    } else if (is_shared(file) && !is_url(store_.location) && !hurried &&
               (there->second.bytes <= quickly_read_bytes || uploads_ % uploads_a_reading == 0)) {
      request.doubted.push_back(file);
    }
  }
  return request;
}

size_t RemoteRun::upload(Entry entry, const Manifest& manifest, const std::stop_token& stop) {
  const CheckpointId id = entry.id;
  const Keys files = files_of(manifest);
  size_t bytes = 0;
  const auto send = [&] {
    const SendRequest request = request_for(id, files);
    const size_t count = request.lacking.size() + request.doubted.size();
    if (count == 0) return;
    // An earlier job's checkpoint is offered only if this disk has all of it.
    const Sent done =
        coordinator_.send(request, id.generation == claim.writer().generation ? helpers_ : 0, stop);
    if (!done.damage.empty()) throw CorruptionError(done.damage);
    if (done.files < count) {
      fail<CorruptionError>("{} of its files are missing from {}", count - done.files,
                            (run_.path() / id.name()).string());
    }
    for (const std::string& file : request.lacking) {
      sent_.insert(key_of(id, file));
      if (broken_.erase(key_of(id, file)) > 0) listing_.objects[key_of(id, file)] = {};
    }
    bytes += done.bytes;
  };

  std::vector<Upload> last;
  if (id.generation == claim.writer().generation && store_.memory_transfers() != nullptr) {
    bytes = coordinator_.await_early_uploads(id, stop);
  }
  adopt(list_store(store_, stop));
  send();
  // It may have changed meanwhile, and without it the manifest would promise too much.
  entry.note = run_.read_note(id);
  last = sidecars_of(entry);
  require_mounted(store_, claim.writer());
  if (entry.note) store_.put({last.front()}, stop);
  add_meter_log(last);
  last.push_back({key_of(id, manifest_name), run_.path() / id.name() / manifest_name});
  store_.put(last, stop);
  require_mounted(store_, claim.writer());
  for (const std::string& file : files) listing_.objects.try_emplace(key_of(id, file));
  sent_.clear();
  ++uploads_;
  summaries_[id.name()] = summary_of(id, manifest);
  note_recorded({entry}, last);
  damaged_.erase(id.name());
  tried_.insert(id.name());
  return bytes;
}

void RemoteRun::record(const std::vector<Entry>& entries, const std::stop_token& stop) {
  std::vector<Upload> uploads;
  for (const Entry& entry : entries)
    std::ranges::move(sidecars_of(entry), std::back_inserter(uploads));
  add_meter_log(uploads);
  require_mounted(store_, claim.writer());
  store_.put(uploads, stop);
  require_mounted(store_, claim.writer());
  note_recorded(entries, uploads);
}

void RemoteRun::fetch_user_files(const Listing& listing) {
  user_files_.fetch(listing);
  user_files_.find_changes(listing);  // It has then seen those that the script is about to delete.
}

bool RemoteRun::sync_user_files(bool may_delete, const std::stop_token& stop) {
  const UserFiles::Changes changes = user_files_.find_changes(listing_);
  const bool deletes = may_delete && !changes.deleted.empty();
  std::vector<Upload> log;
  if (may_delete) add_meter_log(log);  // Otherwise it is about to go with a checkpoint.
  if (deletes || !changes.changed.empty() || !log.empty()) {
    adopt(list_store(store_, stop));
    require_mounted(store_, claim.writer());
    user_files_.upload(changes.changed, stop);
    if (!log.empty()) store_.put(log, stop);
    note_recorded({}, log);
    if (deletes) user_files_.remove(changes.deleted, stop);
  }
  return deletes || changes.deleted.empty();
}

/// A checkpoint that lacks a file there, or has one of the wrong size, is owed again.
void RemoteRun::find_broken_files() {
  for (const CheckpointId& id : listing_.checkpoints()) {
    const Summary& summary = summaries_.at(id.name());
    for (const std::string& file : summary.files) {
      auto there = listing_.objects.find(fmt::format("{}/{}", id.name(), file));
      if (there == listing_.objects.end()) there = listing_.objects.find(key_of(id, file));
      const auto size = summary.bytes.find(file);
      // What this job has sent since the last listing has no status yet.
      if (there != listing_.objects.end() &&
          (size == summary.bytes.end() || there->second == FileStatus{} ||
           there->second.bytes == size->second))
        continue;
      broken_.insert(key_of(id, file));
      damaged_.insert(id.name());
      tried_.erase(id.name());
    }
  }
}

void RemoteRun::mark_abandoned(const Lineage& lineage, const std::stop_token& stop) {
  std::vector<Upload> added;
  Keys removed;
  for (const Entry& entry : entries()) {
    const std::string key = abandoned_file.of(entry.id);
    if (entry.abandoned && lineage.descends_from(entry.id, entry.job())) removed.push_back(key);
    if (!entry.abandoned && lineage.has_abandoned(entry.id, entry.job()))
      added.push_back({.key = key, .text = "\n"});
  }
  if (added.empty() && removed.empty()) return;
  require_mounted(store_, claim.writer());
  if (!added.empty()) store_.put(added, stop);
  store_.remove(removed, stop);
  for (const Upload& upload : added) listing_.objects.try_emplace(upload.key);
  for (const std::string& key : removed) listing_.objects.erase(key);
}

/// Whether a save of this job's may have proved to be no resume point since its note was sent.
bool RemoteRun::is_doubtful(const CheckpointId& id) const {
  if (id.generation != claim.writer().generation) return false;
  const auto note = run_.read_note(id);
  return (note && !note->is_ready()) || !run_.holds(id);
}

void RemoteRun::prune(const std::optional<CheckpointId>& provisional, const std::stop_token& stop) {
  std::optional<Lineage> lineage;
  std::vector<CheckpointId> doomed;
  Keys garbage;
  // A save that is newer than any manifest here may be uploading from staging memory, and so may a
  // later job's.
  const auto may_be_arriving = [&, newest = newest()](const std::string& key) {
    const auto id = CheckpointId::parse(key.substr(0, key.find('/')));
    const int64_t own = claim.writer().generation;
    return id && (id->generation > own ||
                  (id->generation == own && (!newest || id->newer_than(*newest))));
  };
  const auto plan = [&] {
    // What could not be read may only have been out of reach.
    std::erase_if(summaries_, [](const auto& each) { return each.second.entry.damaged; });
    listing_.summarize(store_, summaries_, listing_.checkpoints(), /*manifests=*/true, stop);
    find_broken_files();
    std::vector<Entry> all = entries();
    for (Entry& entry : all) entry.provisional = entry.id == provisional || is_doubtful(entry.id);
    const Lineage* own = newest_lineage(all, &claim.writer().job);
    if (own != nullptr) lineage = *own;
    doomed = expired(all, own, retention_);
    garbage = listing_.garbage(summaries_, doomed);
    std::erase_if(garbage, may_be_arriving);
    return !doomed.empty() || !garbage.empty();
  };
  require_mounted(store_, claim.writer());
  if (plan()) {
    adopt(list_store(store_, stop));
    plan();
  }

  Keys manifests;
  for (const CheckpointId& id : doomed) {
    manifests.push_back(key_of(id, manifest_name));
    summaries_.erase(id.name());
    recorded_.erase(id.name());
  }
  for (const Keys& keys : {manifests, garbage}) {
    for (const std::string& key : keys) listing_.objects.erase(key);
    // If this is cancelled, they may yet vanish, so no upload may count on them.
    broken_.insert(keys.begin(), keys.end());
    store_.remove(keys, stop);
    for (const std::string& key : keys) broken_.erase(key);
  }
  if (lineage) mark_abandoned(*lineage, stop);
  // Every time, since the client's own retries and other nodes leave parts with no error here.
  store_.abort_uploads(
      [&](const std::string& key) { return is_run_key(key) && !may_be_arriving(key); }, stop);
}

}  // namespace dlrt
