#include "streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <thread>

#include "control.h"
#include "pool.h"

namespace fake {
namespace {

constexpr int streams_a_device = 8;

/// Never destroyed, like its threads.
auto& all_queues = *new std::array<Queue, size_t{device_count} * streams_a_device>;
thread_local c10::DeviceIndex chosen_device = 0;
thread_local std::array<c10::StreamId, device_count> chosen_streams{};

c10::Device indexed(c10::Device device) {
  return device.has_index() ? device : current_device();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Point = Queue::Point;

  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { chosen_device = indexed(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    chosen_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {device_type, std::exchange(chosen_device, indexed(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, indexed(device));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    static std::atomic<int> taken = 0;
    return c10::Stream(c10::Stream::UNSAFE, indexed(device), 1 + taken++ % (streams_a_device - 2));
  }
  /// A program's own stream, which is none of the pool's.
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, indexed(device), streams_a_device - 1);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = current_stream(stream.device());
    chosen_streams.at(stream.device_index()) = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Queue::of(stream).end().passed();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Queue::of(stream).end().wait();
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { fake_synchronize(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Point;
    *static_cast<Point*>(*event) = Queue::of(stream).end();
  }
  void block(void* event, const c10::Stream& stream) const override {
    Queue::of(stream).add([point = *static_cast<Point*>(event)] { point.wait(); });
  }
  bool queryEvent(void* event) const override { return static_cast<Point*>(event)->passed(); }
  void synchronizeEvent(void* event) const override { static_cast<Point*>(event)->wait(); }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Point*>(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_memory().note_use(memory.get(), stream);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

bool Queue::Point::passed() const {
  const std::scoped_lock lock(queue->mutex_);
  return queue->done_ >= count;
}

void Queue::Point::wait() const {
  std::unique_lock lock(queue->mutex_);
  queue->changed_.wait(lock, [&] { return queue->done_ >= count; });
}

Queue& Queue::of(const c10::Stream& stream) {
  return all_queues.at(int64_t{stream.device_index()} * streams_a_device + stream.id());
}

void Queue::add(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  if (added_++ == 0) std::thread([this] { serve(); }).detach();
  work_.push_back(std::move(work));
  changed_.notify_all();
}

Queue::Point Queue::end() {
  const std::scoped_lock lock(mutex_);
  return {this, added_};
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !work_.empty(); });
    std::function<void()> work = std::move(work_.front());
    work_.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

c10::Device current_device() {
  return {device_type, chosen_device};
}

c10::Stream current_stream(c10::Device device) {
  device = indexed(device);
  return c10::Stream(c10::Stream::UNSAFE, device, chosen_streams.at(device.index()));
}

}  // namespace fake

void fake_synchronize() {
  for (fake::Queue& queue : fake::all_queues) queue.end().wait();
}

void fake_delay_compute(int milliseconds) {
  fake::Queue::of(fake::current_stream(fake::current_device())).add([milliseconds] {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  });
}
