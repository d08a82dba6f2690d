#include "checkpoint/committer.h"

#include "checkpoint/writer.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {

Committer::Committer(RunDirectory& run, Retention retention)
    : run_(run), retention_(std::move(retention)) {}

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
      committed = commit(id, *snapshot);
    } catch (const std::exception& error) {
      const std::exception_ptr failure = explain(id, *snapshot, error);
      snapshot->abandon(failure);
      keep_failure(failure);
      outcome->set_exception(failure);
      run_.sweep();
      return;
    }
    try {
      if (committed) run_.retire(expired(run_.entries(), retention_));
    } catch (const std::exception& error) {
      warn("saved {}, but cannot prune older checkpoints: {}", id.name(), error.what());
    }
    outcome->set_value(committed);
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
  run_.commit(id, manifest.nonfinite.empty());
  parent_ = id;
  warn_of_risks(id, manifest);
  return true;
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
