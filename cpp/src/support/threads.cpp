#include "support/threads.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <utility>
#include <vector>

namespace dlrt {

std::jthread start_thread(const char* name, std::function<void()> body) {
  return std::jthread([name, body = std::move(body)] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

void run_on_threads(size_t count, const std::function<void()>& body,
                    const std::function<void()>& on_failure) {
  std::mutex mutex;
  std::exception_ptr first;
  const auto guarded = [&] {
    try {
      body();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!first) first = std::current_exception();
      if (on_failure) on_failure();
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (size_t i = 1; i < count; ++i) helpers.push_back(start_thread("dlrt-helper", guarded));
    guarded();
  }
  if (first) std::rethrow_exception(first);
}

bool Turnstile::pass(size_t turn, const std::function<void()>& body) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return broken_ || next_ == turn; });
  if (broken_) return false;
  lock.unlock();
  body();
  lock.lock();
  ++next_;
  changed_.notify_all();
  return true;
}

void Turnstile::break_open() {
  const std::scoped_lock lock(mutex_);
  broken_ = true;
  changed_.notify_all();
}

}  // namespace dlrt
