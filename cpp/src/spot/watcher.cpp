#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "distributed/control_group.h"
#include "dlrt/spot.h"
#include "spot/poller.h"
#include "spot/signal_trap.h"
#include "support/drill_link.h"
#include "support/early_exit.h"
#include "support/elastic_agent.h"
#include "support/heartbeat.h"
#include "support/report.h"
#include "support/stop_mark.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr double spot_notice_seconds = 120;

using Callback = std::function<void(const Notice&)>;

/// A signal handler may not wake a thread, so the thread that calls back looks this often.
constexpr std::chrono::milliseconds signal_latency{50};

WallClock::duration checked_duration(const char* name, double seconds, double least) {
  require(seconds >= least && seconds <= 86400, "{} must be from {} to 86400 seconds, not {}", name,
          least, seconds);
  return std::chrono::duration_cast<WallClock::duration>(Poller::Seconds(seconds));
}

std::string encode_notice(const Notice& notice) {
  const auto deadline = notice.deadline.value_or(WallClock::time_point());
  return packed(static_cast<int>(notice.kind), deadline.time_since_epoch().count());
}

Notice decode_notice(const std::string& text) {
  const Fields fields = unpack(text);
  Notice notice{static_cast<Notice::Kind>(std::stoi(fields.at(0)))};
  if (const WallClock::duration deadline(std::stoll(fields.at(1))); deadline.count() != 0) {
    notice.deadline = WallClock::time_point(deadline);
  }
  return notice;
}

}  // namespace

class SpotWatcher::Impl : public std::enable_shared_from_this<Impl> {
 public:
  explicit Impl(const SpotOptions& options)
      : grace(checked_duration("grace", options.grace, 0)),
        trap_(options.signals, options.signals == SpotOptions().signals) {
    const auto interval = checked_duration("interval", options.interval, 0.001);
    const auto endpoint = find_endpoint(options.endpoint, std::getenv, "/");
    if (options.job) group = std::make_unique<ControlGroup>(options.job, "watcher");
    notice_seconds =
        endpoint ? std::max(spot_notice_seconds - options.interval, 0.0) : options.grace;
    if (!endpoint) return;
    if (!group || options.job->is_first(packed(group->name(), options.job->member.node,
                                               endpoint->host, endpoint->port))) {
      poller_ = start_thread("dlrt-spot", [=, this] { poll(Poller(*endpoint, interval, grace)); });
    }
  }

  /// Takes in any signal that has come, and what the other ranks have heard.
  bool stopping() {
    if (stop_ || closed_) return stop_;
    if (const auto arrival = trap_.caught()) post({Notice::Kind::Signal, arrival->time + grace});
    if (!group) return stop_;
    for (const char* subject : {"save", "stop"}) {
      if (const auto text = group->announcement(subject)) keep(decode_notice(*text));
    }
    return stop_;
  }

  const SignalTrap& trap() const { return trap_; }

  bool take_save() { return save_ && save_.exchange(false); }

  std::optional<Notice> notice() {
    stopping();
    const std::scoped_lock lock(mutex_);
    return notice_;
  }

  /// A notice that came to this rank itself, which so has the task of getting all to act.
  void post(const Notice& notice) {
    if (!keep(notice, true) || !group) return;
    const bool stops = notice.kind != Notice::Kind::Rebalance;
    group->announce(stops ? "stop" : "save", encode_notice(notice));
    group->request(stops ? Action::Stop : Action::Save);
  }

  /// Starts the thread that calls back. In a job it also passes a signal on to the other ranks,
  /// whatever the training thread is doing.
  void start_caller() {
    if (caller_.joinable()) return;
    caller_ = start_thread("dlrt-notice", [self = shared_from_this()] { self->call_back(); });
  }

  void on_notice(Callback callback) {
    const std::scoped_lock lock(mutex_);
    if (closed_) fail("this SpotWatcher is closed");
    callbacks_.push_back(std::move(callback));
    if (notice_) calls_.emplace_back(callbacks_.size() - 1, *notice_);
    start_caller();
    changed_.notify_all();
  }

  void close() {
    stopping();
    {
      const std::scoped_lock lock(mutex_);
      if (closed_.exchange(true)) return;
      changed_.notify_all();
    }
    trap_.release();
    if (poller_.joinable()) poller_.join();
    if (caller_.get_id() == std::this_thread::get_id()) caller_.detach();  // From a callback.
    if (caller_.joinable()) caller_.join();
  }

  const WallClock::duration grace;
  double notice_seconds = 0;
  std::unique_ptr<ControlGroup> group;

 private:
  /// Returns whether it is news.
  bool keep(const Notice& notice, bool first_hand = false) {
    const std::scoped_lock lock(mutex_);
    const bool stops = notice.kind != Notice::Kind::Rebalance;
    if (stop_ || (notice_ && !stops)) return false;
    notice_ = notice;
    if (group && notice.deadline) {
      const ControlPlane::Lock held = group->job().lock();
      group->job().hasten(*notice.deadline);
    }
    if (stops || first_hand) (stops ? stop_ : save_) = true;
    if (stops) drill_link::noticed();
    for (size_t i = 0; i < callbacks_.size(); ++i) calls_.emplace_back(i, notice);
    changed_.notify_all();
    return true;
  }

  void poll(Poller&& poller) {
    const auto wanted = [this] { return !closed_ && !stop_; };
    const auto hear = [this](const Notice& notice) {
      if (notice.kind != Notice::Kind::Rebalance) elastic_agent::noticed();
      post(notice);
    };
    while (wanted()) {
      const auto pause = poller.poll(hear, wanted);
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, pause, [&] { return !wanted(); });
    }
  }

  void call_back() {
    while (true) {
      stopping();
      std::unique_lock lock(mutex_);
      if (calls_.empty()) {
        if (closed_) return;
        changed_.wait_for(lock, signal_latency);
        continue;
      }
      const auto [index, notice] = calls_.front();
      calls_.pop_front();
      const Callback& callback = callbacks_[index];
      lock.unlock();
      try {
        callback(notice);
      } catch (const std::exception& error) {
        warn("an on_notice callback failed: {}", error.what());
      }
    }
  }

  SignalTrap trap_;
  std::atomic<bool> stop_ = false;
  std::atomic<bool> save_ = false;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Notice> notice_;
  std::deque<Callback> callbacks_;  ///< A deque, so that adding one moves no other.
  std::deque<std::pair<size_t, Notice>> calls_;

  // Two threads, so that a request that hangs delays no callback.
  std::jthread poller_;
  std::jthread caller_;
};

SpotWatcher::SpotWatcher(const SpotOptions& options) : impl_(std::make_shared<Impl>(options)) {
  stop_mark::clear();
  heartbeat::paused();
  if (impl_->group) impl_->start_caller();
}

// NOLINTNEXTLINE(bugprone-exception-escape): fmt throws for a null string, and is given none.
SpotWatcher::~SpotWatcher() {
  close();
}

Action SpotWatcher::check() {
  heartbeat::looped();
  if (!impl_->group) return check_alone();
  drill_link::checked();
  return impl_->group->step(impl_->stopping() ? Action::Stop : Action::Continue);
}

Action SpotWatcher::check_alone() {
  drill_link::checked();
  if (impl_->stopping()) return Action::Stop;
  return impl_->take_save() ? Action::Save : Action::Continue;
}

bool SpotWatcher::stopping() {
  return impl_->stopping();
}

std::string SpotWatcher::stop_reason() {
  const Notice::Kind kind = notice().value_or(Notice{}).kind;
  const auto arrival = impl_->trap().caught();
  if (kind != Notice::Kind::Signal || !arrival) return fmt::format("a notice ({})", name_of(kind));
  if (arrival->signal == SIGINT) return "Ctrl-C";
  return arrival->signal == SIGTERM ? "SIGTERM" : fmt::format("signal {}", arrival->signal);
}

std::optional<WallClock::time_point> SpotWatcher::stop_deadline() {
  // Nearly no time is left. A deadline that has passed would mean that nobody knows.
  if (impl_->trap().aborted()) return WallClock::now() + std::chrono::milliseconds(1);
  return notice().value_or(Notice{}).deadline;
}

std::optional<double> SpotWatcher::notice_seconds() const {
  return impl_->notice_seconds;
}

std::optional<Notice> SpotWatcher::notice() {
  return impl_->notice();
}

void SpotWatcher::on_notice(std::function<void(const Notice&)> callback) {
  impl_->on_notice(std::move(callback));
}

void SpotWatcher::trigger() {
  impl_->post({Notice::Kind::Manual, WallClock::now() + impl_->grace});
}

void SpotWatcher::exit() {
  if (impl_->group) impl_->group->barrier("exit()");
  drill_link::stopped();
  stop_mark::set();
  has_stopped_early = true;
  const std::optional<Notice> cause = notice();
  if (cause && (!impl_->group || impl_->group->rank() == 0))
    log_info("stopping on {}", stop_reason());
  fail<Preempted>("stopped on a notice ({})", cause ? name_of(cause->kind) : "none");
}

void SpotWatcher::close() {
  heartbeat::paused();
  impl_->close();
}

}  // namespace dlrt
