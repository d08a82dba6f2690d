#include "checkpoint/run/committer.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint/format/file_names.h"
#include "support/report.h"

namespace dlrt {

Committer::Committer(RunDirectory& run, RankGroup& ranks, CommitListener* listener,
                     DeadlineEstimator& estimator, const CheckpointOptions& options)
    : run_(run),
      ranks_(ranks),
      listener_(listener != nullptr ? *listener : no_listener_),
      estimator_(estimator),
      retention_(options.retention),
      dedup_index_(run.disk(), options.skip_unchanged) {}

void Committer::set_parent(std::optional<CheckpointId> parent, const std::optional<Manifest>& own) {
  parent_ = parent;
  dedup_index_.forget();
  if (parent && own) dedup_index_.remember(run_.path(), *parent, *own);
}

void Committer::hurry() {
  hurried_ = true;
  listener_.hurry();
}

Attempt Committer::save(SaveRequest request, std::shared_ptr<Snapshot> snapshot) {
  const CheckpointId id = request.id;
  auto outcome = std::make_shared<std::promise<SaveOutcome>>();
  Attempt attempt{id, outcome->get_future()};
  enqueue([this, id, request = std::move(request), snapshot = std::move(snapshot), outcome] {
    const auto start = std::chrono::steady_clock::now();
    try {
      const SaveOutcome result = commit(request, snapshot);
      if (result == SaveOutcome::Torn && !has_seen_tearing_.exchange(true)) {
        warn(
            "the optimizer's state changed outside its step() while step {} was being saved. That "
            "save is retried, and from now on training waits until the optimizer's state has been "
            "copied.",
            id.step);
      }
      if (result == SaveOutcome::Committed && !hurried_)
        estimator_.saved(std::chrono::steady_clock::now() - start, snapshot->data_bytes());
      outcome->set_value(result);
      if (result == SaveOutcome::Halted) return;
    } catch (const Abandoned& error) {
      send_warning(error.what());
      outcome->set_exception(std::current_exception());
    } catch (const std::exception& error) {
      const std::exception_ptr failure = explain(id, *snapshot, error);
      snapshot->abandon(failure);
      queue_.keep_failure(failure);
      outcome->set_exception(failure);
    }
    run_.settle(id);
    run_.sweep();
  });
  return attempt;
}

Path Committer::begin(const CheckpointId& id) {
  Path directory = run_.begin(id);
  ranks_.await(run_.path(), [&] { return run_.shows(directory.filename()); });
  // A file that an upload found damaged may be a shared one.
  const int64_t corruptions = listener_.corruptions();
  if (std::exchange(corruptions_seen_, corruptions) != corruptions) dedup_index_.forget();
  dedup_index_.scrub(hurried_);
  return directory;
}

SaveOutcome Committer::commit(const SaveRequest& request,
                              const std::shared_ptr<Snapshot>& snapshot) {
  Destination destination{.begin = [&] { return begin(request.id); },
                          .complete =
                              [&](Manifest& manifest) {
                                manifest.parent = parent_;
                                manifest.provenance = request.provenance;
                              },
                          .commit = [&](const Manifest& manifest) { publish(request, manifest); }};
  if (topology_.count > 1) {
    destination.commit_on_each_disk = [&](const auto&... written) {
      commit_on_each_disk(request, written...);
    };
  }
  destination.on_plain_file = listener_.follow_write(request.id, snapshot);
  SaveResult result = write_checkpoint(run_.disk(), ranks_, *snapshot, dedup_index_, destination);
  if (result.outcome == SaveOutcome::Committed) {
    parent_ = request.id;
    post_nonfinite(std::move(result.nonfinite));
    dedup_index_.remember(run_.path(), request.id, snapshot->manifest());
  }
  return result.outcome;
}

/// Each disk gets the manifest beside its own ranks' parts, and then keeps what rank 0's keeps.
void Committer::commit_on_each_disk(const SaveRequest& request, const Path& directory,
                                    const std::string& text, const Manifest& manifest) {
  const CheckpointId& id = request.id;
  const bool keeps = topology_.keeper == ranks_.rank();
  const auto commit_here = [&] {
    if (!keeps) return "";
    write_text(run_.disk(), directory / partial_name, "");
    write_text(run_.disk(), directory / manifest_name, text);
    if (!ranks_.leads()) run_.commit(id, nullptr);
    return "";
  };
  const auto conclude = [&](const auto&) {
    publish(request, manifest);
    Fields names;
    for (const CheckpointId& each : run_.list()) names.push_back(each.name());
    return pack(names);
  };
  const Fields kept =
      unpack(ranks_.combine(fmt::format("the commit of step {}", id.step), commit_here, conclude));
  if (!keeps || ranks_.leads()) return;
  prune_after(id, [&] {
    std::vector<CheckpointId> ids = run_.list();
    std::erase_if(ids, [&](const CheckpointId& each) {
      return std::ranges::count(kept, each.name()) > 0 || !run_.is_partial(each);
    });
    return ids;
  });
}

void Committer::publish(const SaveRequest& request, const Manifest& manifest) {
  const CheckpointId& id = request.id;
  if (request.is_provisional) provisional_ = id;
  if (!flush_note(id)) run_.write_note(id, request.note);
  run_.commit(id, describe(manifest));
  flush_note(id);
  parent_ = id;
  prunes_ = request.prunes;
  log_info("saved step {} in {}", id.step, (run_.path() / id.name()).string());
  warn_of_risks(id, manifest);
  prune_after(id, [&] { return review(); });
}

bool Committer::flush_note(const CheckpointId& id) {
  std::unique_lock lock(mutex_);
  const auto found = notes_.extract(id.name());
  lock.unlock();
  if (!found) return false;
  const auto count = c10::make_scope_exit([&] { --unwritten_notes_; });
  if (provisional_ == id) provisional_.reset();
  if (!run_.holds(id)) return false;  // It has failed, or been pruned.
  run_.write_note(id, found.mapped());
  return true;
}

void Committer::annotate(const CheckpointId& id, ResumeNote note) {
  if (!ranks_.leads()) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!notes_.insert_or_assign(id.name(), std::move(note)).second) return;
    ++unwritten_notes_;
  }
  enqueue([this, id] {
    ++unwritten_notes_;  // Until the mirror has heard of it too.
    const auto count = c10::make_scope_exit([&] { --unwritten_notes_; });
    if (!flush_note(id)) return;
    prune_after(id, [&] { return review(); });
    run_.sweep();
  });
}

void Committer::post_nonfinite(std::vector<std::string> names) {
  const std::scoped_lock lock(mutex_);
  nonfinite_ = std::move(names);
  has_nonfinite_news_ = true;
}

std::optional<std::vector<std::string>> Committer::take_nonfinite() {
  if (!has_nonfinite_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  has_nonfinite_news_ = false;
  return std::move(nonfinite_);
}

void Committer::prune_after(const CheckpointId& id,
                            const std::function<std::vector<CheckpointId>()>& choose) {
  try {
    run_.retire(choose());
  } catch (const std::exception& error) {
    warn("saved {}, but cannot prune older checkpoints: {}", id.name(), error.what());
  }
}

std::vector<CheckpointId> Committer::review() {
  std::vector<Entry> entries = run_.entries();
  for (Entry& entry : entries) entry.provisional = entry.id == provisional_;
  const Lineage* lineage = newest_lineage(entries, &job_);
  if (lineage != nullptr) mark_abandoned(entries, *lineage);
  std::vector<CheckpointId> doomed = expired(entries, prunes_ ? lineage : nullptr, retention_);
  return listener_.offer(entries, std::move(doomed));
}

/// Manifests say the same, but a fallback must know it when the newest of them is lost.
void Committer::mark_abandoned(const std::vector<Entry>& entries, const Lineage& lineage) {
  for (const Entry& entry : entries) {
    const std::string name = abandoned_file.of(entry.id);
    if (!entry.abandoned && lineage.has_abandoned(entry.id, entry.job())) run_.mark(name);
    if (entry.abandoned && lineage.descends_from(entry.id, entry.job()))
      run_.disk().remove(run_.path() / name);
  }
}

void Committer::prune() {
  if (!ranks_.leads()) return;
  enqueue([this] {
    prunes_ = true;
    prune_after(parent_.value_or(CheckpointId{}), [&] { return review(); });
    run_.sweep();
  });
}

std::exception_ptr Committer::explain(const CheckpointId& id, const Snapshot& snapshot,
                                      const std::exception& error) {
  try {
    run_.check_claim();  // A newer job sweeps this one's files away, which looks like any failure.
  } catch (const CheckpointError&) {
    return std::current_exception();
  }
  std::string advice;
  if (dynamic_cast<const std::system_error*>(&error) != nullptr) {
    advice = fmt::format(
        "\n  The checkpoint needs {} bytes of free space on a writable disk, in addition to the "
        "checkpoints that are kept.",
        snapshot.data_bytes());
  }
  return std::make_exception_ptr(CheckpointError(
      fmt::format("cannot save step {} in {}: {}{}\n  Earlier checkpoints are intact.", id.step,
                  run_.path().string(), error.what(), advice)));
}

void Committer::warn_of_risks(const CheckpointId& id, const Manifest& manifest) {
  if (std::exchange(was_finite_, manifest.nonfinite.empty()) && !was_finite_) {
    warn("{} holds NaN or infinity. The last finite checkpoint will not be pruned.{}", id.name(),
         indented(manifest.nonfinite));
  }
  if (ranking_ == Ranking::MetricMissing && retention_.keep_best) {
    ranking_ = Ranking::Settled;
    warn(
        "keep_best ranks by \"{}\", but record() was not given a metric with that name. Check the "
        "spelling.",
        retention_.keep_best->metric);
  }
}

void Committer::record(const CheckpointId& id, Metrics metrics) {
  if (!ranks_.leads()) return;
  enqueue([this, id, metrics = std::move(metrics)] {
    if (retention_.keep_best && ranking_ != Ranking::Settled) {
      const bool ranks = metrics.contains(retention_.keep_best->metric);
      ranking_ = ranks ? Ranking::Settled : Ranking::MetricMissing;
    }
    if (!run_.record(id, metrics)) {
      warn("the metrics of step {} were dropped: its checkpoint failed or is already pruned.",
           id.step);
      return;
    }
    run_.retire(review());
    run_.sweep();
  });
}

void Committer::set_status(const char* status, int64_t step) {
  enqueue([this, status, step] {
    run_.sweep();
    try {
      run_.write_status(status, step, listener_.location());
    } catch (const std::system_error& error) {
      warn("cannot record that the run is {}: {}", status, error.what());
    }
  });
}

void Committer::withdraw() {
  enqueue([this] { ranks_.withdraw(); });
}

void Committer::enqueue(std::function<void()> job) {
  queue_.add([this, job = std::move(job)] {
    try {
      job();
    } catch (const CheckpointError&) {
      throw;
    } catch (const std::exception& error) {
      fail<CheckpointError>("cannot update {}: {}", run_.path().string(), error.what());
    }
  });
}

}  // namespace dlrt
