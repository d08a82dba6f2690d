#include "support/threads.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <mutex>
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
  const auto guarded = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!first) first = std::current_exception();
      if (on_failure) on_failure();
    }
  };
  {
    std::vector<std::jthread> helpers;
    guarded([&] {
      while (helpers.size() + 1 < count) {
        helpers.push_back(start_thread("dlrt-helper", [&] { guarded(body); }));
      }
      body();
    });
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace dlrt
