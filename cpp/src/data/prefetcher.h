#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "data/order.h"

namespace dlrt {

/// Makes the batches that follow the last one asked for, on threads. A batch is a pure function
/// of its cursor, so the threads hold no state that a checkpoint would need.
class Prefetcher {
 public:
  using Make = std::function<Batch(const Cursor&)>;
  using Advance = std::function<Cursor(const Cursor&)>;

  Prefetcher(Make make, Advance advance, size_t threads, size_t depth);
  ~Prefetcher();

  /// Any cursor will do; one that was not foreseen throws away what was read ahead.
  /// For one thread at a time.
  Batch get(const Cursor& cursor);
  /// The batch after the last `get`, if no thread has to be waited for and it does not fail.
  std::optional<Batch> try_get(const Cursor& cursor);

 private:
  struct Task {
    Cursor cursor;
    bool started = false;
    bool done = false;
    Batch batch;
    std::exception_ptr failure;
  };

  void work();

  Make make_;
  Advance advance_;
  size_t thread_count_;
  size_t depth_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable job_done_;
  std::deque<std::shared_ptr<Task>> jobs_;
  std::stop_source stop_;
  std::vector<std::jthread> threads_;
};

}  // namespace dlrt
