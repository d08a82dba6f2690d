#include "data/prefetcher.h"

#include <algorithm>

#include "support/interrupt.h"
#include "support/threads.h"

namespace dlrt {

Prefetcher::Prefetcher(Make make, Advance advance, size_t threads, size_t depth)
    : make_(std::move(make)), advance_(std::move(advance)), thread_count_(threads), depth_(depth) {}

Prefetcher::~Prefetcher() {
  const std::scoped_lock lock(mutex_);
  stop_.request_stop();
  has_work_.notify_all();
}

Batch Prefetcher::get(const Cursor& cursor) {
  if (thread_count_ == 0) return make_(cursor);
  std::optional<Batch> first;
  if (threads_.empty()) first = make_(cursor);  // With nothing to compete with it.
  std::unique_lock lock(mutex_);
  // Started only now, so that nothing is read before a restore has said where to begin.
  while (threads_.size() < thread_count_) {
    threads_.push_back(start_thread("dlrt-loader", [this] { work(); }));
  }
  if (jobs_.empty() || jobs_.front()->cursor != cursor) {
    jobs_ = {std::make_shared<Task>(Task{cursor})};
  }
  while (jobs_.size() <= depth_) {
    jobs_.push_back(std::make_shared<Task>(Task{advance_(jobs_.back()->cursor)}));
    has_work_.notify_one();
  }
  const std::shared_ptr<Task> job = std::move(jobs_.front());
  jobs_.pop_front();
  if (first) return *std::move(first);
  if (!job->started) {
    lock.unlock();
    return make_(cursor);  // Sooner than waiting for a thread to take it up.
  }
  while (!job_done_.wait_for(lock, std::chrono::milliseconds(100), [&] { return job->done; })) {
    lock.unlock();
    check_interrupt();  // The thread may be waiting out an outage.
    lock.lock();
  }
  if (job->failure) std::rethrow_exception(job->failure);
  return std::move(job->batch);
}

std::optional<Batch> Prefetcher::try_get(const Cursor& cursor) {
  if (const std::scoped_lock lock(mutex_); !jobs_.empty()) {
    if (!jobs_.front()->done || jobs_.front()->failure) return std::nullopt;
  }
  try {
    return get(cursor);
  } catch (const std::exception&) {
    return std::nullopt;  // It fails again when its own turn comes.
  }
}

void Prefetcher::work() {
  interrupt_this_thread_on(stop_.get_token());
  std::unique_lock lock(mutex_);
  while (!stop_.stop_requested()) {
    const auto waiting = std::ranges::find(jobs_, false, &Task::started);
    if (waiting == jobs_.end()) {
      has_work_.wait(lock);
      continue;
    }
    const auto job = std::shared_ptr(*waiting);  // `get` may drop it from the queue meanwhile.
    job->started = true;
    lock.unlock();
    try {
      job->batch = make_(job->cursor);
    } catch (...) {
      job->failure = std::current_exception();
    }
    lock.lock();
    job->done = true;
    job_done_.notify_one();
  }
}

}  // namespace dlrt
