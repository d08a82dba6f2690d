#include "checkpoint/mirror/mirror.h"

#include <algorithm>
#include <future>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/run_identity.h"
#include "support/interrupt.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

/// What is left of a notice for saying that the mirror is behind, and for leaving.
constexpr double parting_seconds = 2;
/// How long a wait bears with a mirror that has lost this job's files.
constexpr double remounting_seconds = 5;
/// How long the first step waits for a mirror that does not answer.
constexpr std::chrono::seconds longest_silence{10};

/// Throws for a failure that is no outage, such as a lack of permission.
void refuse_if_lasting(const Store& store, const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  const int code = system != nullptr ? system->code().value() : 0;
  if (code == EACCES || code == EPERM || code == EROFS ||
      dynamic_cast<const Unwritable*>(&error) != nullptr) {
    fail<CheckpointError>("cannot write to the mirror {}: {}", store.location, error.what());
  }
}

std::optional<double> seconds_left(StopSignal* watcher) {
  const auto deadline = watcher != nullptr ? watcher->stop_deadline() : std::nullopt;
  if (!deadline) return std::nullopt;
  return std::chrono::duration<double>(*deadline - std::chrono::system_clock::now()).count();
}

}  // namespace

Mirror::Mirror(const CheckpointOptions& options, const RunDirectory& run,
               DeadlineEstimator& estimator)
    : run_(run),
      estimator_(estimator),
      timeout_(options.mirror_timeout),
      store_(open_store(options.mirror.value_or(""), run.shared_disk())),
      coordinator_(options.job, [this](const auto&... request) { return send(request...); }),
      remote_run_(*store_, run, coordinator_, options) {
  if (is_url(store_->location)) return;
  std::error_code unknown;
  const Path here = std::filesystem::weakly_canonical(run.path(), unknown);
  require(unknown || here != std::filesystem::weakly_canonical(store_->location, unknown),
          "the mirror is the run's own directory, {}. Choose a location that survives the loss of "
          "this disk, such as S3 or EFS.",
          store_->location);
}

std::optional<Listing> Mirror::look(bool may_put_off) {
  if (!may_put_off && !remote_run_.claim.was_listed()) return list_store(*store_);
  const Deadline deadline(longest_silence);
  const auto request = std::make_shared<std::packaged_task<Objects()>>(
      [store = store_, stop = deadline.token()] { return store->list(stop); });
  std::future<Objects> result = request->get_future();
  start_thread("dlrt-list", [request] {
    (*request)();
  }).detach();  // On a hard NFS mount, nothing can end it.
  while (result.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    check_interrupt();
    if (deadline.token().stop_requested()) return std::nullopt;
  }
  try {
    Listing listing{result.get()};
    remote_run_.claim.check_still_there(listing);
    return listing;
  } catch (const std::exception& error) {
    refuse_if_lasting(*store_, error);
    return std::nullopt;  // The uploader warns when it fails in turn.
  }
}

int64_t Mirror::claim(RunWriter writer, std::optional<Listing>& listing) {
  uploader_.reset();
  writer.generation = std::max({writer.generation, remote_run_.claim.least_generation(),
                                listing ? listing->newest_generation() + 1 : 0});
  try {
    if (listing) return remote_run_.claim.take(writer, *listing, Deadline(longest_silence).token());
  } catch (const std::exception& error) {
    refuse_if_lasting(*store_, error);
    remote_run_.claim.note_listing(listing.value_or(Listing{}));
    listing.reset();
  }
  remote_run_.claim.put_off(writer);
  return writer.generation;
}

bool Mirror::start(std::optional<Listing> listing, size_t helpers) {
  const bool is_claimed = listing.has_value();
  writer_ = remote_run_.claim.writer();
  if (is_claimed) run_.mark(mirror_marker(*store_));
  remote_run_.begin(std::move(listing).value_or(Listing{}), helpers);
  uploader_.emplace(remote_run_, run_, coordinator_, estimator_, store_->location);
  return is_claimed;
}

void Mirror::join(const RunWriter& writer, bool is_claimed, const RankGroup& ranks) {
  writer_ = writer;
  const std::string key = claim_file.of(writer.generation);
  bool is_out_of_reach = !is_claimed;
  const auto is_shared_with_rank_0 = [&] {
    try {
      if (is_out_of_reach) return true;
      const Deadline deadline(longest_silence);
      if (!store_->list(deadline.token()).contains(key)) return false;
      store_->put({{.key = key}}, deadline.token());
      store_->check_writable(deadline.token());
    } catch (const std::exception& error) {
      refuse_if_lasting(*store_, error);
      is_out_of_reach = true;
    }
    return true;
  };
  ranks.await(store_->location, is_shared_with_rank_0);
  if (!is_out_of_reach) run_.mark(mirror_marker(*store_));
  coordinator_.serve(/*keeps_a_disk=*/true);
}

std::vector<CheckpointId> Mirror::offer(const std::vector<Entry>& local,
                                        std::vector<CheckpointId> doomed) {
  return uploader_ ? uploader_->offer(local, std::move(doomed)) : doomed;
}

/// Only while the mirror is up to date. Otherwise an earlier upload needs the network, or it is out
/// of reach, or not even claimed.
PlainFileListener Mirror::follow_write(const CheckpointId& id,
                                       const std::shared_ptr<Snapshot>& snapshot) {
  was_interrupted_ = false;
  const MirrorProgress progress = coordinator_.progress();
  const bool is_up_to_date = progress.is_claimed && progress.settled && progress.error.empty() &&
                             progress.takeover.empty();
  return is_up_to_date ? early_upload_.follow(id, snapshot) : nullptr;
}

Sent Mirror::send(const SendRequest& request, const std::stop_token& stop) {
  if (request.lacking.empty() && request.doubted.empty())
    return {.bytes = early_upload_.await(request.id, stop)};
  require_mounted(*store_, writer_);
  Sent sent = send_files(*store_, run_, request, stop);
  require_mounted(*store_, writer_);
  return sent;
}

void Mirror::check_claim() const {
  if (coordinator_.is_taken_over()) throw CheckpointError(coordinator_.progress().takeover);
}

Mirror::WaitResult Mirror::wait_until_settled(Wait wait, StopSignal* watcher) {
  int64_t failures_seen = coordinator_.progress().failures;
  if (uploader_ && wait == Wait::Notice) uploader_->hurry(seconds_left(watcher));
  if (uploader_) uploader_->retry_now();
  // A process that has outlived its deadline has time that nobody knows, and may as well use it.
  const std::optional<double> left = seconds_left(watcher);
  const bool is_overdue = left && *left <= 0;
  const double margin = std::min(parting_seconds, left.value_or(timeout_) / 4);

  std::optional<std::chrono::steady_clock::time_point> failing_since;
  while (!stopped_) {
    const MirrorProgress progress = coordinator_.progress();
    if (progress.settled && (progress.pruned || wait != Wait::Pruning)) return {progress};
    const auto now = std::chrono::steady_clock::now();
    failing_since =
        progress.error.empty() ? std::nullopt : std::optional(failing_since.value_or(now));
    // Only a new failure ends the wait: after an old one, a retry may be going well.
    if (std::exchange(failures_seen, progress.failures) < progress.failures && failing_since) {
      if (wait == Wait::Briefly) return {progress, "the last attempt failed"};
      const double outage = std::chrono::duration<double>(now - *failing_since).count();
      if (is_overdue ||
          outage >= std::min(timeout_, progress.is_gone ? remounting_seconds : timeout_))
        return {progress, fmt::format("it could not be written for {:.0f} s", outage)};
    }
    if (const auto still = seconds_left(watcher); !is_overdue && still && *still <= margin) {
      return {progress, "the preemption deadline was reached"};
    }
    if (wait == Wait::Briefly && was_interrupted_)
      return {progress, "Ctrl-C ended the wait for it"};
    was_interrupted_ = true;
    check_interrupt();
    was_interrupted_ = false;
    coordinator_.watch(true);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {coordinator_.progress()};
}

bool Mirror::still_has(const CheckpointId& id) const {
  try {
    return run_.disk().status(Path(store_->location) / key_of(id, manifest_name)).has_value();
  } catch (const std::system_error&) {
    return false;
  }
}

std::optional<std::string> Mirror::await(const std::optional<CheckpointId>& wanted, Wait wait,
                                         StopSignal* watcher) {
  const auto [progress, cause] = wait_until_settled(wait, watcher);
  coordinator_.watch(false);
  const std::string& detail = progress.takeover.empty() ? progress.error : progress.takeover;
  std::string why = cause + (cause.empty() || detail.empty() ? "" : ": ") + detail;
  if (why.empty()) why = "the upload was cancelled";
  if (wanted && (!progress.newest || wanted->newer_than(*progress.newest))) {
    return fmt::format("step {} is in {}, but NOT in the mirror {}, {}. The cause: {}",
                       wanted->step, run_.path().string(), store_->location,
                       progress.newest
                           ? fmt::format("whose last upload was step {}", progress.newest->step)
                           : "which has no checkpoint",
                       why);
  }
  if (wanted && progress.newest && progress.settled && uploader_ && !stopped_ &&
      !is_url(store_->location) && !still_has(*progress.newest)) {
    return fmt::format(
        "step {} is in {}, but NOT in the mirror {} any more. Is its file system mounted?",
        wanted->step, run_.path().string(), store_->location);
  }
  if (progress.lost && wait != Wait::Notice) {
    return fmt::format(
        "step {0} is pinned, but is damaged in {1} and so is NOT in the mirror {2}. If you no "
        "longer need it, run `dlrt unpin {1} --step {0}`.",
        progress.lost->step, run_.path().string(), store_->location);
  }
  if (wanted && !progress.settled) {
    return fmt::format(
        "the mirror {} has step {}, but some other files, such as metrics or an older checkpoint, "
        "are NOT uploaded yet. The cause: {}",
        store_->location, wanted->step, why);
  }
  return std::nullopt;
}

void Mirror::stop() {
  stopped_ = true;
  early_upload_.cancel();
  if (uploader_) uploader_->stop();
}

}  // namespace dlrt
