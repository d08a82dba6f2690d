#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>

namespace dlrt {

/// Starts a named thread that receives no asynchronous signal, SIGPIPE included.
std::jthread start_thread(const char* name, std::function<void()> body);

/// Runs `body` on `count` threads, the caller's among them, and rethrows the first exception.
/// `on_failure` runs after any exception, to release threads that wait for the failed one.
void run_on_threads(size_t count, const std::function<void()>& body,
                    const std::function<void()>& on_failure = {});

/// Lets numbered tasks through one stretch of code in order, starting from 0.
class Turnstile {
 public:
  /// Runs `body` when it is `turn`'s turn. Returns false, without running it, once broken.
  bool pass(size_t turn, const std::function<void()>& body);
  void break_open();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t next_ = 0;
  bool broken_ = false;
};

}  // namespace dlrt
