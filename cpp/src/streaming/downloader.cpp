#include "streaming/downloader.h"

#include <algorithm>
#include <atomic>

#include "support/heartbeat.h"
#include "support/interrupt.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt::data {
namespace {

constexpr std::chrono::milliseconds first_retry{50};
constexpr std::chrono::milliseconds slowest_retry{5000};
constexpr std::chrono::minutes between_complaints{5};

std::atomic<size_t> downloaders = 0;

/// Each takes up to three descriptors, of which a process may have only 1,024. Half of them are
/// kept for what is urgent.
size_t most_downloads() {
  return std::clamp<size_t>(192 / std::max<size_t>(downloaders, 1), 4, 64);
}

}  // namespace

Downloader::Downloader() {
  ++downloaders;
}

Downloader::~Downloader() {
  --downloaders;
  const std::scoped_lock lock(mutex_);
  stop_.request_stop();
  changed_.notify_all();
}

std::shared_future<void> Downloader::start(std::function<void()> work, bool is_urgent) {
  const std::scoped_lock lock(mutex_);
  std::shared_future<void> result =
      (is_urgent ? urgent_ : later_).emplace_back(std::move(work)).get_future();
  // Work may start more while the destructor joins the threads.
  if (!stop_.stop_requested() && idle_ < urgent_.size() + later_.size() &&
      threads_.size() < most_downloads())
    threads_.push_back(start_thread("dlrt-download", [this] { serve(); }));
  changed_.notify_one();
  return result;
}

void Downloader::wait(const std::shared_future<void>& work) {
  while (work.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
    check_interrupt();
  work.get();
}

void Downloader::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    changed_.wait(lock, [&] {
      return stop_.stop_requested() || !urgent_.empty() ||
             (!later_.empty() && running_ < most_downloads() / 2);
    });
    --idle_;
    if (stop_.stop_requested()) return;
    auto& queue = urgent_.empty() ? later_ : urgent_;
    std::packaged_task<void()> work = std::move(queue.front());
    queue.pop_front();
    ++running_;
    lock.unlock();
    work();
    lock.lock();
    --running_;
  }
}

/// Its lines go straight to stderr, since Python's log is written only once a call returns.
void Downloader::read(const S3Object& object, uint64_t offset, std::span<char> into) {
  using Clock = std::chrono::steady_clock;
  std::optional<heartbeat::LongWork> waiting;
  for (auto pause = first_retry;; pause = std::min(2 * pause, slowest_retry)) {
    try {
      objects_.read(object, offset, into, stop_.get_token());
      const std::scoped_lock lock(mutex_);
      if (const auto began = waiting ? std::exchange(outage_began_, std::nullopt) : std::nullopt) {
        fmt::print(stderr, "dlrt: S3 answers again, after {:.0f} s.\n",
                   std::chrono::duration<double>(Clock::now() - *began).count());
      }
      return;
    } catch (const Unwritable& error) {
      fail("cannot read {}: {}", object.url, error.what());
    } catch (const CheckpointError& error) {
      if (stop_.stop_requested()) throw;
      if (!waiting) waiting.emplace();
      const std::scoped_lock lock(mutex_);
      if (!outage_began_) next_complaint_ = outage_began_.emplace(Clock::now());
      if (Clock::now() >= next_complaint_) {
        next_complaint_ = Clock::now() + between_complaints;
        fmt::print(stderr, "dlrt: cannot read {} now, and will keep trying: {}\n", object.url,
                   error.what());
      }
    }
    poll_until(pause, [&] { return stop_.stop_requested(); });
  }
}

}  // namespace dlrt::data
