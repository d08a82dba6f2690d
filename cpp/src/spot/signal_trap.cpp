#include "spot/signal_trap.h"

#include <unistd.h>

#include <algorithm>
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
  std::atomic<pid_t> sender;
  std::atomic<uint32_t> count_when_trapped;
  struct sigaction previous;
  int traps;
};

std::array<SignalSlot, NSIG> signal_slots;
std::mutex signal_mutex;

/// One Ctrl-C may come twice: from the terminal, and passed on by a launcher.
bool is_echo(const SignalSlot& slot, const siginfo_t& info) {
  return slot.count != slot.count_when_trapped && info.si_pid != slot.sender &&
         time(nullptr) - slot.arrival <= 1;
}

void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  SignalSlot& slot = signal_slots[signal];
  // A forked child has no watcher, and must still die when its parent terminates it.
  bool passes_on = getpid() != slot.owner;
  if (!passes_on && !(signal == SIGINT && is_echo(slot, *info))) {
    slot.arrival = time(nullptr);
    slot.sender = info->si_pid;
    passes_on = slot.count++ != slot.count_when_trapped && signal == SIGINT;
    // The script may be far from its next step, and the person is waiting for a sign.
    constexpr std::string_view sign =
        "\ndlrt: stopping at the next step. Press Ctrl-C again to abort.\n";
    if (signal == SIGINT && !passes_on)
      std::ignore = write(STDERR_FILENO, sign.data(), sign.size());
  }
  if (passes_on) {
    sigaction(signal, &slot.previous, nullptr);
    raise(signal);
  }
  errno = saved_errno;
}

}  // namespace

SignalTrap::SignalTrap(const std::vector<int>& signals, bool spares_ignored_sigint) {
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
    struct sigaction previous{};
    sigaction(signal, nullptr, &previous);
    if (spares_ignored_sigint && signal == SIGINT && previous.sa_handler == SIG_IGN) continue;
    if (previous.sa_sigaction != on_signal) slot.previous = previous;
    counts_.emplace_back(signal, slot.count);
    slot.count_when_trapped = slot.count.load();
    ++slot.traps;
    slot.owner = getpid();
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_RESTART | SA_SIGINFO;
    sigaction(signal, &action, nullptr);
  }
}

std::optional<SignalTrap::Arrival> SignalTrap::caught() const {
  for (const auto& [signal, count] : counts_) {
    const SignalSlot& slot = signal_slots[signal];
    if (slot.count != count) {
      return Arrival{signal, std::chrono::system_clock::from_time_t(slot.arrival)};
    }
  }
  return std::nullopt;
}

bool SignalTrap::aborted() const {
  return std::ranges::any_of(counts_, [](const auto& each) {
    return each.first == SIGINT && signal_slots[SIGINT].count - each.second > 1;
  });
}

void SignalTrap::release() {
  const std::scoped_lock lock(signal_mutex);
  if (std::exchange(released_, true)) return;
  for (const auto& [signal, count] : counts_) {
    SignalSlot& slot = signal_slots[signal];
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    // A handler that the program has installed since then stays.
    if (--slot.traps == 0 && current.sa_sigaction == on_signal) {
      sigaction(signal, &slot.previous, nullptr);
    }
  }
}

}  // namespace dlrt
