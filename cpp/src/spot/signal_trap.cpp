#include "spot/signal_trap.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <mutex>

#include "support/report.h"

namespace dlrt {
namespace {

struct SignalSlot {
  std::atomic<uint32_t> count;
  std::atomic<time_t> arrival;
  std::atomic<pid_t> owner;
  struct sigaction previous;
  int traps;
};

std::array<SignalSlot, NSIG> signal_slots;
std::mutex signal_mutex;

void on_signal(int signal) {
  const int saved_errno = errno;
  SignalSlot& slot = signal_slots[signal];
  if (getpid() == slot.owner) {
    slot.arrival = time(nullptr);
    ++slot.count;
  } else {
    // A forked child has no watcher, and must still die when its parent terminates it.
    sigaction(signal, &slot.previous, nullptr);
    raise(signal);
  }
  errno = saved_errno;
}

}  // namespace

SignalTrap::SignalTrap(const std::vector<int>& signals) {
  for (const int signal : signals) {
    const bool is_fault =
        signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL;
    require(signal != SIGKILL && signal != SIGSTOP && !is_fault &&
                sigaction(signal, nullptr, nullptr) == 0,
            "signal {} cannot be watched. Choose one such as SIGTERM or SIGUSR1.", signal);
  }
  const std::scoped_lock lock(signal_mutex);
  for (const int signal : signals) {
    SignalSlot& slot = signal_slots[signal];
    counts_.emplace_back(signal, slot.count);
    ++slot.traps;
    slot.owner = getpid();
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART;
    struct sigaction previous{};
    sigaction(signal, &action, &previous);
    if (previous.sa_handler != on_signal) slot.previous = previous;
  }
}

std::optional<std::chrono::system_clock::time_point> SignalTrap::caught() const {
  for (const auto& [signal, count] : counts_) {
    const SignalSlot& slot = signal_slots[signal];
    if (slot.count != count) return std::chrono::system_clock::from_time_t(slot.arrival);
  }
  return std::nullopt;
}

void SignalTrap::release() {
  const std::scoped_lock lock(signal_mutex);
  if (std::exchange(released_, true)) return;
  for (const auto& [signal, count] : counts_) {
    SignalSlot& slot = signal_slots[signal];
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    // A handler that the program has installed since then stays.
    if (--slot.traps == 0 && current.sa_handler == on_signal) {
      sigaction(signal, &slot.previous, nullptr);
    }
  }
}

}  // namespace dlrt
