#pragma once

#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace fake {

constexpr c10::DeviceType device_type = c10::DeviceType::PrivateUse1;
constexpr int device_count = 2;

/// One stream: a thread that runs what it is given, in order.
class Queue {
 public:
  /// The work that a queue had been given by one moment.
  struct Point {
    Queue* queue = nullptr;
    int64_t count = 0;

    bool passed() const;
    void wait() const;
  };

  static Queue& of(const c10::Stream& stream);

  void add(std::function<void()> work);
  Point end();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> work_;
  int64_t added_ = 0;
  int64_t done_ = 0;
};

c10::Device current_device();
c10::Stream current_stream(c10::Device device);

}  // namespace fake
