#include "checkpoint/mirror/fetch.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "storage/scratch.h"
#include "support/interrupt.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr const char* fetched_from_name = ".fetched-from";

}  // namespace

std::string mirror_fetched_from(const RunDirectory& run) {
  const Path file = run.path() / fetched_from_name;
  return run.disk().status(file) ? read_text(run.disk(), file, PATH_MAX) : "";
}

Keys Fetcher::remedy_for(const CorruptionError& damage, const CheckpointReader* stored) {
  if (damage.files().empty()) throw damage;
  if (mirror_ == nullptr) {
    if (!run_.is_partial(id_) || disk_.exists(damage.files().front())) throw damage;
    throw CorruptionError(
        fmt::format(
            "{}, since this disk has only a part of that checkpoint. Read it from the run's mirror",
            damage.what()),
        damage.files());
  }
  Keys files;
  for (const Path& path : damage.files()) {
    const std::string& file = files.emplace_back(path.filename());
    // A shared file may first have come from another checkpoint on this disk.
    if (tries_[file] > (is_shared(file) ? 1 : 0)) {
      const std::string object = mirror_->location + "/" + key_of(id_, file);
      std::string what = damage.what();
      if (!what.starts_with(path.string()))
        fail<CorruptionError>("{}, and the mirror's copy {} could not repair it", what, object);
      throw CorruptionError(what.replace(0, path.string().size(), object));
    }
  }
  // A reader meets the ranks' parts one by one, and each call to the mirror takes a while.
  if (stored != nullptr && files.front().ends_with(".json")) {
    for (size_t rank = 0; rank < stored->manifest.parts.size(); ++rank) {
      if (!disk_.exists(checkpoint_ / part_name(rank))) files.push_back(part_name(rank));
    }
  }
  return files;
}

void Fetcher::fetch(const std::set<std::string>& files, bool downloads) {
  try {
    if (downloads && !files.empty()) download(files);
  } catch (const std::exception& error) {
    fail<CheckpointError>("cannot fetch {} from {}: {}\n  Nothing was changed.",
                          checkpoint_.filename().string(), mirror_->location, error.what());
  }
  for (const std::string& file : files) ++tries_[file];
}

bool Fetcher::link_from_sibling(const std::string& file) {
  for (const CheckpointId& id : run_.list()) {
    try {
      disk_.link(run_.path() / id.name() / file, checkpoint_ / file);
      return true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the mirror has it.
    }
  }
  return false;
}

void Fetcher::download(const std::set<std::string>& files) {
  if (!disk_.exists(checkpoint_)) {
    // At one stroke, or a kill could leave what looks like a damaged checkpoint.
    const Path marked = run_.path() / scratch_name();
    make_directories(disk_, marked);
    write_text(disk_, marked / partial_name, "");
    if (mirror_fetched_from(run_) != mirror_->location) {
      write_text(disk_, marked / fetched_from_name, mirror_->location);
      disk_.rename(marked / fetched_from_name, run_.path() / fetched_from_name);
    }
    disk_.rename(marked, checkpoint_);
  }
  Keys keys;
  for (const std::string& file : files) {
    const bool is_first = tries_[file] == 0;
    if (!is_first && linked_.erase(file) == 0) continue;
    if (disk_.exists(checkpoint_ / file)) {
      mended_.push_back((checkpoint_ / file).string());
    } else if (is_first && is_shared(file) && link_from_sibling(file)) {
      linked_.insert(file);
      continue;
    }
    keys.push_back(key_of(id_, file));
  }

  const Path scratch = run_.path() / scratch_name();
  try {
    mirror_->get(keys, scratch);
    for (const std::string& key : keys) {
      if (!disk_.exists(scratch / key)) continue;
      disk_.open(scratch / key, Access::Cached)->sync();
      disk_.rename(scratch / key, checkpoint_ / Path(key).filename());
    }
  } catch (const std::exception&) {
    remove_tree(disk_, scratch);
    throw;
  }
  remove_tree(disk_, scratch);
  disk_.sync_directory(checkpoint_);
}

void Fetcher::finish(bool may_stand_alone, const std::set<std::string>& avoided) {
  if (tries_.empty()) return;
  std::erase_if(mended_, [&](const Path& file) { return avoided.contains(file.filename()); });
  if (!mended_.empty()) {
    warn("replaced damaged files with their copies in {}:{}", mirror_->location, indented(mended_));
  }
  const auto is_here = [&](const std::string& file) {
    return disk_.exists(locate(disk_, checkpoint_, file));
  };
  if (may_stand_alone &&
      std::ranges::all_of(files_of(load_manifest(disk_, checkpoint_)), is_here)) {
    disk_.remove(checkpoint_ / partial_name);
  }
}

void fetch_missing_files(const RunDirectory& run, Store& mirror, const CheckpointId& id) {
  const Path checkpoint = run.path() / id.name();
  const int lock = open(checkpoint.c_str(), O_RDONLY | O_CLOEXEC);
  const auto unlock = c10::make_scope_exit([&] {
    flock(lock, LOCK_UN);  // A fork may have a copy.
    close(lock);
  });
  while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  std::set<std::string> missing;
  for (const std::string& file : files_of(load_manifest(run.disk(), checkpoint))) {
    if (!run.disk().exists(locate(run.disk(), checkpoint, file))) missing.insert(file);
  }
  Fetcher fetcher(run, &mirror, id.name());
  fetcher.fetch(missing, /*downloads=*/true);
  fetcher.finish(/*may_stand_alone=*/true, {});
}

}  // namespace dlrt
