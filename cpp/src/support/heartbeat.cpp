#include "support/heartbeat.h"

#include <ATen/record_function.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>

#include "support/report.h"
#include "support/threads.h"
#include "support/variables.h"

namespace dlrt::heartbeat {
namespace {

/// No round number, so that it does not keep time with a loop.
using Ticks = std::chrono::duration<int64_t, std::ratio<47, 1000>>;
constexpr int64_t ticks_a_status = 4;
constexpr int64_t quiet_ticks_before_probe = 10;
/// The status is overwritten in place, so that a disk which fills up does not look like a hang.
constexpr size_t status_bytes = 1024;

std::atomic<int64_t> own_beats = 0;
std::atomic<int64_t> last_step = 0;
std::atomic<int> long_works = 0;
std::atomic<bool> is_stepping = false;
std::atomic<bool> has_begun = false;

std::unique_ptr<at::ObserverContext> note_operation(const at::RecordFunction& /*operation*/) {
  ++own_beats;
  return nullptr;
}

class Monitor {
 public:
  explicit Monitor(const std::filesystem::path& folder)
      : file_(folder / fmt::format("{}.json", getpid())) {}

  void serve() {
    while (true) {
      const auto next = std::chrono::floor<Ticks>(std::chrono::system_clock::now()) + Ticks(1);
      std::this_thread::sleep_for(next - std::chrono::system_clock::now());
      const std::scoped_lock lock(mutex);
      if (is_exiting_) return;
      take_sample(next.time_since_epoch().count());
      if (++samples_ % ticks_a_status == 1) write_status();
    }
  }

  /// From here on, torch's own objects are being destroyed.
  void exit() {
    const std::scoped_lock lock(mutex);
    is_exiting_ = sample_.is_in_long_work = true;
    write_status();
  }

  void remove_probe() {
    if (probe_) at::removeCallback(*probe_);
    probe_.reset();
  }

  std::mutex mutex;
  int rank = 0;
  int size = 1;
  Exchange exchange;
  std::function<int64_t()> count_collectives;

 private:
  void take_sample(int64_t tick) {
    try {
      if (count_collectives) collectives_ = count_collectives();
    } catch (const std::exception&) {
      count_collectives = nullptr;  // The group is gone, or its backend does not count.
    }
    const int64_t beats = own_beats;
    quiet_ticks_ = beats == sample_.beats ? quiet_ticks_ + 1 : 0;
    // Watching operations slows each one a little, so it is done only while nothing else shows.
    if (quiet_ticks_ == 0) remove_probe();
    if (quiet_ticks_ == quiet_ticks_before_probe) {
      probe_ = at::addGlobalCallback(
          at::RecordFunctionCallback(note_operation).scopes({at::RecordScope::FUNCTION}));
    }
    const int64_t step = last_step;
    sample_ = {tick, step + collectives_, step, beats, long_works > 0 || !is_stepping};
    job_ = exchange ? exchange(sample_) : JobProgress{};
  }

  void write_status() {
    const nlohmann::json status{{"rank", rank},
                                {"size", size},
                                {"step", sample_.step},
                                {"collectives", collectives_},
                                {"beats", sample_.beats + job_.beats},
                                {"long_work", sample_.is_in_long_work || job_.is_in_long_work},
                                {"behind", job_.behind.substr(0, status_bytes / 2)}};
    std::string text = status.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    text.resize(status_bytes, ' ');
    file_.seekp(0) << text << std::flush;
  }

  std::ofstream file_;
  Sample sample_;
  JobProgress job_;
  int64_t samples_ = 0;
  int64_t quiet_ticks_ = 0;
  int64_t collectives_ = 0;
  std::optional<at::CallbackHandle> probe_;
  bool is_exiting_ = false;
};

/// Null outside `dlrt run`. Never destroyed, since its thread is never joined.
std::atomic<Monitor*> running_monitor = nullptr;

void with_monitor(const std::function<void(Monitor&)>& work) {
  if (Monitor* monitor = running_monitor) work(*monitor);
}

bool handle_forks_and_exit() {
  at::hasGlobalCallbacks();  // Makes torch's list now, so that it outlives the handler below.
  // A fork must not catch the thread inside torch's lock. The child starts its own if it trains.
  pthread_atfork([] { with_monitor([](Monitor& monitor) { monitor.mutex.lock(); }); },
                 [] { with_monitor([](Monitor& monitor) { monitor.mutex.unlock(); }); },
                 [] {
                   with_monitor(&Monitor::remove_probe);
                   running_monitor = nullptr;
                   has_begun = is_stepping = false;
                 });
  return std::atexit([] { with_monitor(&Monitor::exit); }) == 0;
}

void begin() {
  if (has_begun || has_begun.exchange(true)) return;
  const auto folder = variable(std::getenv, "DLRT_HEARTBEAT_DIR");
  if (!folder) return;
  [[maybe_unused]] static const bool is_handled = handle_forks_and_exit();
  auto* monitor = new Monitor(*folder);
  running_monitor = monitor;
  start_thread("dlrt-heartbeat", [monitor] { monitor->serve(); }).detach();
}

}  // namespace

void reached(int64_t step) {
  last_step = step;
  looped();
}

void looped() {
  begin();
  is_stepping = true;
  ++own_beats;
}

void paused() {
  begin();
  is_stepping = false;
}

LongWork::LongWork() {
  begin();
  ++long_works;
}

LongWork::~LongWork() {
  ++own_beats;
  --long_works;
}

void join(int rank, int size, Exchange exchange) {
  begin();
  with_monitor([&](Monitor& monitor) {
    const std::scoped_lock lock(monitor.mutex);
    monitor.rank = rank;
    monitor.size = size;
    monitor.exchange = std::move(exchange);
  });
}

void count_collectives_with(std::function<int64_t()> count) {
  with_monitor([&](Monitor& monitor) {
    const std::scoped_lock lock(monitor.mutex);
    monitor.count_collectives = std::move(count);
  });
}

}  // namespace dlrt::heartbeat
