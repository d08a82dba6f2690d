#include "support/pipeline.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "support/interrupt.h"
#include "support/threads.h"

namespace dlrt {
namespace {

class PipelineRun {
 public:
  explicit PipelineRun(const Pipeline& plan) : plan_(plan), transferred_(plan.pieces) {}

  void transfer() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return all(started_) || started_ - finished_ < plan_.window; });
      if (all(started_)) return;
      const size_t piece = started_++;
      unlocked(lock, plan_.transfer, piece);
      transferred_[piece] = true;
      changed_.notify_all();
    }
  }

  void compute() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return all(digested_) || transferred_[digested_]; });
      if (all(digested_)) return;
      const size_t piece = digested_;
      transferred_[piece] = false;  // Keeps the other threads out until it is digested.
      unlocked(lock, plan_.digest, piece);
      ++digested_;
      changed_.notify_all();
      if (plan_.finish) unlocked(lock, plan_.finish, piece);
      ++finished_;
      changed_.notify_all();
    }
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (
        !changed_.wait_for(lock, std::chrono::milliseconds(20), [&] { return all(finished_); })) {
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
  }

  void fail() {
    if (plan_.on_failure) plan_.on_failure();
    const std::scoped_lock lock(mutex_);
    failed_ = true;
    changed_.notify_all();
  }

 private:
  bool all(size_t count) const { return failed_ || count == plan_.pieces; }

  static void unlocked(std::unique_lock<std::mutex>& lock, const Pipeline::Stage& stage,
                       size_t piece) {
    lock.unlock();
    stage(piece);
    lock.lock();
  }

  const Pipeline& plan_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> transferred_;
  size_t started_ = 0;
  size_t digested_ = 0;
  size_t finished_ = 0;
  bool failed_ = false;
};

}  // namespace

void Pipeline::run() const {
  PipelineRun state(*this);
  const size_t transferring = std::min(transfer_threads, pieces);
  std::atomic<size_t> joined = 0;
  const auto work = [&, caller = std::this_thread::get_id()] {
    if (is_interruptible && std::this_thread::get_id() == caller) return state.watch();
    joined++ < transferring ? state.transfer() : state.compute();
  };
  run_on_threads(transferring + std::min(compute_threads, pieces) + (is_interruptible ? 1 : 0),
                 work, [&] { state.fail(); });
}

}  // namespace dlrt
