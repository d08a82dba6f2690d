#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "checkpoint/ranks.h"
#include "checkpoint/run_directory.h"
#include "checkpoint/snapshot.h"

namespace dlrt {

/// One attempt to save.
struct Attempt {
  CheckpointId id;
  /// True once durable, and false if a snapshot was not intact or a rank halted; or the failure.
  std::shared_future<bool> committed;
};

/// Makes every change to a run's directory, in the order asked, on a thread of its own.
/// Its methods are for one thread at a time.
class Committer {
 public:
  Committer(RunDirectory& run, Ranks& ranks, Retention retention);
  ~Committer();

  /// The next checkpoint's parent. Only while idle.
  void set_parent(std::optional<CheckpointId> parent) { parent_ = parent; }

  Attempt save(const CheckpointId& id, std::shared_ptr<Snapshot> snapshot);
  void record(const CheckpointId& id, Metrics metrics);
  void set_status(const char* status, int64_t step);
  /// Tells the other ranks that this one takes part in no save after those already asked for.
  void withdraw();

  /// The step of the last commit. Only while idle.
  int64_t committed_step() const { return parent_ ? parent_->step : 0; }

  bool idle();
  void drain();

  bool has_failure() const { return has_failure_; }
  /// Throws the first failure since the last call, if there was one.
  void throw_failure();

 private:
  void enqueue(std::function<void()> job);
  void serve();
  void keep_failure(const std::exception_ptr& failure);
  bool commit(const CheckpointId& id, Snapshot& snapshot);
  bool commit_together(const CheckpointId& id, Snapshot& snapshot, const Share& share);
  void publish(const CheckpointId& id, const Manifest& manifest);
  std::exception_ptr explain(const CheckpointId& id, const Snapshot& snapshot,
                             const std::exception& error);
  void warn_of_risks(const CheckpointId& id, const Manifest& manifest);

  RunDirectory& run_;
  Ranks& ranks_;
  const Retention retention_;

  // The thread's own.
  std::optional<CheckpointId> parent_;
  bool was_finite_ = true;
  bool warned_of_drift_ = false;
  enum class Ranking { Unknown, MetricMissing, Settled } ranking_ = Ranking::Unknown;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;  ///< The first is running.
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> has_failure_ = false;
  std::jthread thread_;
};

}  // namespace dlrt
