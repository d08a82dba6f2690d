#include "checkpoint/mirror/uploader.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr std::chrono::duration<double> first_pause{0.05};
constexpr std::chrono::duration<double> hurried_pause{0.5};
constexpr std::chrono::duration<double> longest_pause{30};
constexpr std::chrono::minutes between_warnings{5};

template <class Work>
auto without(std::unique_lock<std::mutex>& lock, const Work& work) {
  lock.unlock();
  const std::unique_ptr<std::unique_lock<std::mutex>, void (*)(std::unique_lock<std::mutex>*)>
      relock(&lock, [](auto* held) { held->lock(); });
  return work();
}

}  // namespace

Uploader::Uploader(RemoteRun& remote_run, const RunDirectory& run, UploadCoordinator& coordinator,
                   DeadlineEstimator& estimator, std::string location)
    : remote_run_(remote_run),
      run_(run),
      coordinator_(coordinator),
      estimator_(estimator),
      location_(std::move(location)),
      is_connected_(remote_run.claim.is_held()) {
  progress_.is_claimed = is_connected_;
  thread_ = start_thread("dlrt-mirror", [this] { serve(); });
}

std::vector<CheckpointId> Uploader::offer(std::vector<Entry> local,
                                          std::vector<CheckpointId> doomed) {
  const Lock lock(mutex_);
  for (const Entry& entry : local) {
    if (entry.damaged) damaged_.push_back(entry.id);
  }
  std::erase_if(local, [&](const Entry& entry) {
    return entry.damaged || std::ranges::count(doomed, entry.id) > 0;
  });
  if (sending_) std::erase(doomed, *sending_);
  if (stopping_) return doomed;
  recordable_ = local;
  std::erase_if(local, [](const Entry& entry) { return entry.fragment; });
  if (sending_ && is_backfilling_ && !local.empty() && !local_.empty() &&
      local.front().id != local_.front().id) {
    cancel_.request_stop();
  }
  local_ = std::move(local);
  announce_news();
  return doomed;
}

void Uploader::announce_news() {
  files_due_ = FilesDue::BeforeCheckpoint;
  has_news_ = true;
  progress_.settled = false;
  coordinator_.publish(progress_);
  changed_.notify_all();
}

void Uploader::retry_now() {
  const Lock lock(mutex_);
  pause_ = {};
  next_try_ = {};
  if (!stopping_ && is_connected_) announce_news();
  changed_.notify_all();
}

void Uploader::hurry(std::optional<double> seconds_left) {
  const Lock lock(mutex_);
  if (std::exchange(hurried_, true)) return;
  const bool is_best_hope =
      is_sending_shared_ || (seconds_left && estimator_.upload_seconds() > *seconds_left);
  const bool is_ahead_of_mirror =
      sending_ && (!progress_.newest || sending_->newer_than(*progress_.newest));
  if (sending_ && !local_.empty() && *sending_ == local_.front().id) return;
  if (!is_ahead_of_mirror || !is_best_hope) cancel_.request_stop();
}

void Uploader::stop() {
  const Lock lock(mutex_);
  stopping_ = true;
  cancel_.request_stop();
  changed_.notify_all();
}

void Uploader::serve() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return has_news_ || stopping_; });
  while (!stopping_) {
    has_news_ = false;
    const auto unsure = std::ranges::find_if(local_, &Entry::provisional);
    const auto before = std::exchange(
        provisional_, unsure != local_.end() ? std::optional(unsure->id) : std::nullopt);
    if (before && before != provisional_ && before == remote_run_.newest())
      progress_.pruned = false;
    for (const CheckpointId& id : std::exchange(damaged_, {})) remote_run_.mark_damaged(id);
    RemoteRun::Owed owed = remote_run_.owed(local_);
    if (hurried_) owed.recent.clear();
    progress_.lost = owed.lost;
    const std::vector<Entry> unrecorded = remote_run_.unrecorded(recordable_);
    progress_.newest = remote_run_.newest();
    progress_.is_claimed = is_connected_;
    progress_.settled = is_connected_ && owed.urgent.empty() && owed.pinned.empty() &&
                        owed.recent.empty() && unrecorded.empty() && files_due_ == FilesDue::No;
    progress_.pruned = progress_.pruned || hurried_;
    coordinator_.publish(progress_);

    if (progress_.settled && progress_.pruned) {
      changed_.wait(lock, [&] { return has_news_ || stopping_; });
    } else if (Clock::now() < next_try_) {
      changed_.wait_until(lock, next_try_);
    } else {
      work(lock, owed, unrecorded);
    }
  }
  // No rank may wait for what will not come.
  progress_.newest = remote_run_.newest();
  progress_.settled = progress_.pruned = true;
  coordinator_.publish(progress_);
}

void Uploader::work(Lock& lock, const RemoteRun::Owed& owed, const std::vector<Entry>& unrecorded) {
  cancel_ = {};
  const bool sent_files_last = std::exchange(sent_files_last_, false);
  try {
    if (!is_connected_) {
      without(lock, [&, stop = cancel_.get_token()] { remote_run_.catch_up(stop); });
      is_connected_ = true;
    } else if (!unrecorded.empty() && (!hurried_ || owed.urgent.empty())) {
      without(lock, [&, stop = cancel_.get_token()] { remote_run_.record(unrecorded, stop); });
      progress_.pruned = false;
    } else if (!progress_.pruned) {
      return prune(lock);
    } else if (files_due_ != FilesDue::No &&
               (owed.urgent.empty() ||
                (files_due_ == FilesDue::BeforeCheckpoint && !hurried_ && !sent_files_last))) {
      sync_user_files(lock, !owed.urgent.empty());
      // It may have had nothing to send, and so shows only that its own failure is over.
      if (!sent_files_last) return;
    } else {
      // The newest and those that are pinned take turns, so that neither starves.
      const bool sends_newest =
          !owed.urgent.empty() && (hurried_ || !sent_newest_last_ || owed.pinned.empty());
      is_backfilling_ = !sends_newest && owed.pinned.empty();
      sent_newest_last_ = sends_newest;
      upload(lock, sends_newest      ? owed.urgent.front()
                   : is_backfilling_ ? owed.recent.front()
                                     : owed.pinned.back());
    }
    progress_.error.clear();
    pause_ = {};
  } catch (const TakenOver& error) {
    progress_.takeover = error.what();
    stopping_ = true;
  } catch (const CorruptionError& error) {
    progress_.error = error.what();
    ++progress_.damages;
    remote_run_.give_up_on(sending_.value_or(CheckpointId{}));
    warn("a checkpoint cannot be copied to {}: {}", location_, error.what());
  } catch (const std::exception& error) {
    progress_.is_gone = dynamic_cast<const ClaimLost*>(&error) != nullptr;
    if (!cancel_.stop_requested()) note_failure(error.what());
  }
  sending_.reset();
}

void Uploader::upload(Lock& lock, const Entry& entry) {
  const auto start = Clock::now();
  sending_ = entry.id;
  is_sending_shared_ = false;
  const Manifest manifest =
      without(lock, [&] { return load_manifest(run_.disk(), run_.path() / entry.id.name()); });
  is_sending_shared_ = remote_run_.lacks_shared(files_of(manifest));
  const size_t bytes = without(
      lock, [&, stop = cancel_.get_token()] { return remote_run_.upload(entry, manifest, stop); });
  progress_.pruned = false;
  // Shared files go once, so they say nothing of the final upload.
  if (bytes > 0 && !is_sending_shared_ && !hurried_)
    estimator_.uploaded(Clock::now() - start, bytes);
}

void Uploader::sync_user_files(Lock& lock, bool owes_checkpoint) {
  sent_files_last_ = true;  // Or files that keep changing would starve the checkpoints.
  files_due_ = FilesDue::No;
  bool is_done = false;
  const auto come_back = c10::make_scope_exit([&] {
    if (!is_done && files_due_ == FilesDue::No) files_due_ = FilesDue::AfterCheckpoint;
  });
  is_done = without(lock, [&, stop = cancel_.get_token()] {
    return remote_run_.sync_user_files(/*may_delete=*/!owes_checkpoint, stop);
  });
}

/// A failure here loses nothing, and waits for the next upload.
void Uploader::prune(Lock& lock) {
  try {
    without(lock, [&, spared = provisional_, stop = cancel_.get_token()] {
      remote_run_.prune(spared, stop);
    });
    warned_of_pruning_ = false;
  } catch (const TakenOver&) {
    throw;
  } catch (const std::exception& error) {
    if (!cancel_.stop_requested() && !std::exchange(warned_of_pruning_, true)) {
      warn("cannot prune {}: {}", location_, error.what());
    }
  }
  progress_.pruned = true;
}

void Uploader::note_failure(const std::string& why) {
  const auto now = Clock::now();
  if (progress_.error.empty() || now >= next_warning_) {
    next_warning_ = now + between_warnings;
    warn("cannot copy to {}: {}\n  {} exist only on the local disk until an upload succeeds.",
         location_, why,
         progress_.newest ? fmt::format("Steps after {}", progress_.newest->step) : "Checkpoints");
  }
  progress_.error = why;
  ++progress_.failures;
  pause_ = std::clamp(2 * pause_, first_pause, hurried_ ? hurried_pause : longest_pause);
  next_try_ = now + std::chrono::duration_cast<Clock::duration>(pause_);
}

}  // namespace dlrt
