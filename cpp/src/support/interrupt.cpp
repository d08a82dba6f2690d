#include "support/interrupt.h"

#include <condition_variable>
#include <mutex>

namespace dlrt {
namespace {

bool (*is_interrupted)() = [] { return false; };
thread_local std::stop_token own_stop;

}  // namespace

void set_interrupt_check(bool (*pressed)()) {
  is_interrupted = pressed;
}

void check_interrupt() {
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass)
  if (own_stop.stop_requested() || is_interrupted()) throw Interrupted();
}

void interrupt_this_thread_on(std::stop_token stop) {
  own_stop = std::move(stop);
}

Deadline::Deadline(std::chrono::milliseconds limit)
    : timer_([this, limit](const std::stop_token& destroyed) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any().wait_for(lock, destroyed, limit, [] { return false; });
        source_.request_stop();
      }) {}

}  // namespace dlrt
