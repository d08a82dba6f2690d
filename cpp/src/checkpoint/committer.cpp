#include "checkpoint/committer.h"

#include "checkpoint/reports.h"
#include "checkpoint/writer.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {

Committer::Committer(RunDirectory& run, Ranks& ranks, Retention retention)
    : run_(run), ranks_(ranks), retention_(std::move(retention)) {}

Committer::~Committer() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

Attempt Committer::save(const CheckpointId& id, std::shared_ptr<Snapshot> snapshot) {
  auto outcome = std::make_shared<std::promise<bool>>();
  Attempt attempt{id, outcome->get_future()};
  enqueue([this, id, snapshot = std::move(snapshot), outcome] {
    bool committed = false;
    try {
      const std::optional<Share>& share = snapshot->share();
      committed = share ? commit_together(id, *snapshot, *share) : commit(id, *snapshot);
    } catch (const Halted&) {
      outcome->set_value(false);
      return;
    } catch (const std::exception& error) {
      const std::exception_ptr failure = explain(id, *snapshot, error);
      snapshot->abandon(failure);
      keep_failure(failure);
      outcome->set_exception(failure);
      run_.settle(id);
      run_.sweep();
      return;
    }
    try {
      if (committed && ranks_.leads()) run_.retire(expired(run_.entries(), retention_));
    } catch (const std::exception& error) {
      warn("saved {}, but cannot prune older checkpoints: {}", id.name(), error.what());
    }
    outcome->set_value(committed);
    run_.settle(id);
    run_.sweep();
  });
  return attempt;
}

bool Committer::commit(const CheckpointId& id, Snapshot& snapshot) {
  snapshot.await_writing();
  const Path directory = run_.begin(id);
  write_tensor_files(run_.disk(), directory, snapshot);
  Manifest& manifest = snapshot.manifest();
  manifest.parent = parent_;
  write_text(run_.disk(), directory / manifest_name, encode_manifest(manifest));
  if (!snapshot.intact()) return false;
  publish(id, manifest);
  return true;
}

/// Each rank writes its part and reports it; rank 0 then adds the manifest and commits.
bool Committer::commit_together(const CheckpointId& id, Snapshot& snapshot, const Share& share) {
  Path directory;
  const auto write_part = [&]() -> std::string {
    try {
      snapshot.await_writing();
      directory = run_.begin(id);
      ranks_.await(run_.path(), [&] { return run_.shows(directory.filename()); });
      write_tensor_files(run_.disk(), directory, snapshot);
      const std::string text = encode_manifest(snapshot.manifest());
      write_text(run_.disk(), directory / part_name(ranks_.rank()), text);
      run_.disk().sync_directory(directory);
      return snapshot.intact() ? write_report(share, snapshot.manifest(), text) : "";
    } catch (...) {
      snapshot.abandon(std::current_exception());  // The trainer must not wait for the other ranks.
      throw;
    }
  };
  const auto conclude = [&](const std::vector<std::string>& reports) -> std::string {
    if (std::ranges::count(reports, "") > 0) return "spoiled";
    Merged merged = merge_reports(share, reports);
    if (merged.dissenter) return std::to_string(*merged.dissenter);
    Manifest& manifest = merged.manifest;
    manifest.step = id.step;
    manifest.parent = parent_;
    manifest.environment = snapshot.manifest().environment;
    write_text(run_.disk(), directory / manifest_name, encode_manifest(manifest));
    publish(id, manifest);
    if (!merged.drifts.empty() && !std::exchange(warned_of_drift_, true)) {
      warn(
          "these tensors differ between ranks, but are stored once, so a resume would change them. "
          "If they should differ, wrap them in dlrt.PerRank.{}",
          indented(merged.drifts));
    }
    return "committed";
  };

  const std::string purpose = fmt::format("the save of step {}", id.step);
  const std::string verdict = ranks_.combine(purpose, write_part, conclude);
  if (verdict == "committed") parent_ = id;
  if (verdict == "committed" || verdict == "spoiled") return verdict == "committed";
  const int dissenter = std::stoi(verdict);
  throw CheckpointError(ranks_.combine(
      purpose, [&] { return ranks_.rank() == dissenter ? encode_manifest(share.common) : ""; },
      [&](const std::vector<std::string>& texts) {
        return fmt::format(
            "the state differs between ranks 0 and {}. Wrap what is each rank's own in "
            "dlrt.PerRank.{}",
            dissenter, indented(disagreements(share.common, parse_manifest(texts[dissenter]))));
      }));
}

void Committer::publish(const CheckpointId& id, const Manifest& manifest) {
  run_.commit(id, manifest.nonfinite.empty());
  parent_ = id;
  warn_of_risks(id, manifest);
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
    size_t bytes = 0;
    for (const FilePlan& file : snapshot.files()) bytes += file.data_bytes;
    advice = fmt::format(
        "\n  The checkpoint needs {} bytes for its tensors, on a writable disk, beside those that "
        "are kept.",
        bytes);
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
    warn("keep_best ranks by \"{}\", but record() was given only other names. Check the spelling.",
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
    run_.retire(expired(run_.entries(), retention_));
    run_.sweep();
  });
}

void Committer::set_status(const char* status, int64_t step) {
  enqueue([this, status, step] {
    run_.sweep();
    try {
      run_.write_status(status, step);
    } catch (const std::system_error& error) {
      warn("cannot record that the run is {}: {}", status, error.what());
    }
  });
}

void Committer::withdraw() {
  enqueue([this] { ranks_.withdraw(); });
}

void Committer::enqueue(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread("dlrt-commit", [this] { serve(); });
  jobs_.push_back(std::move(job));
  changed_.notify_all();
}

void Committer::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::function<void()> job = std::move(jobs_.front());
    lock.unlock();
    try {
      job();
    } catch (const CheckpointError&) {
      keep_failure(std::current_exception());
    } catch (const std::exception& error) {
      keep_failure(std::make_exception_ptr(CheckpointError(
          fmt::format("cannot update {}: {}", run_.path().string(), error.what()))));
    }
    job = nullptr;
    lock.lock();
    jobs_.pop_front();
    changed_.notify_all();
  }
}

bool Committer::idle() {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty();
}

void Committer::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return jobs_.empty(); });
}

void Committer::keep_failure(const std::exception_ptr& failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = failure;
  has_failure_ = true;
}

void Committer::throw_failure() {
  std::unique_lock lock(mutex_);
  has_failure_ = false;
  if (const std::exception_ptr failure = std::exchange(failure_, nullptr)) {
    lock.unlock();
    std::rethrow_exception(failure);
  }
}

}  // namespace dlrt
