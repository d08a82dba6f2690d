#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include "storage/s3_objects.h"

namespace dlrt::data {

/// Threads that read from S3, and wait out an outage. Thread safe.
class Downloader {
 public:
  Downloader();
  Downloader(const Downloader&) = delete;
  ~Downloader();

  /// Runs `work` on one of the threads: if `is_urgent`, ahead of all that is not.
  std::shared_future<void> start(std::function<void()> work, bool is_urgent);
  /// Throws what the work did. Ctrl-C ends the wait.
  static void wait(const std::shared_future<void>& work);

  // For that work. It fails, naming the object, only if trying again cannot help.
  void read(const S3Object& object, uint64_t offset, std::span<char> into);
  std::string read(const S3Object& object, uint64_t offset, uint64_t bytes) {
    std::string content(bytes, '\0');
    read(object, offset, content);
    return content;
  }
  std::stop_token stop_token() const { return stop_.get_token(); }

 private:
  void serve();

  const S3Objects objects_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> urgent_;
  std::deque<std::packaged_task<void()>> later_;
  size_t idle_ = 0;
  size_t running_ = 0;
  std::optional<std::chrono::steady_clock::time_point> outage_began_;
  std::chrono::steady_clock::time_point next_complaint_;
  std::stop_source stop_;
  std::vector<std::jthread> threads_;
};

}  // namespace dlrt::data
