#include "support/interrupt.h"

#include <condition_variable>
#include <mutex>

namespace dlrt {
namespace {

bool (*is_interrupted)() = [] { return false; };

}  // namespace

void set_interrupt_check(bool (*pressed)()) {
  is_interrupted = pressed;
}

void check_interrupt() {
  if (is_interrupted()) throw Interrupted();  // NOLINT(bugprone-std-exception-baseclass)
}

Deadline::Deadline(std::chrono::milliseconds limit)
    : timer_([this, limit](const std::stop_token& destroyed) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any().wait_for(lock, destroyed, limit, [] { return false; });
        source_.request_stop();
      }) {}

}  // namespace dlrt
