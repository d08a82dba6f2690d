#include "support/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "support/cuda_runtime.h"
#include "support/host_tensor.h"
#include "support/numa.h"
#include "support/report.h"

namespace dlrt {
namespace {

Frontend the_frontend;

/// The scope of each call to a device. A new thread is on device 0, and CUDA would take memory
/// there on behalf of a process that trains on another.
class DeviceCall {
 public:
  explicit DeviceCall(c10::Device device) : there_(device) {
    relaxed_.emplace(device);  // Guard: another thread may be capturing.
  }

 private:
  c10::DeviceGuard there_;
  std::optional<cuda::RelaxedCapture> relaxed_;
};

std::optional<int> node_beside(c10::Device device) {
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, std::optional<int>> nodes;
  const std::scoped_lock lock(mutex);
  const auto [known, is_new] = nodes.try_emplace(device.index());
  if (is_new) known->second = numa_node_of(cuda::pci_address(device), "/");
  return known->second;
}

/// The same stream each time, since torch keeps a cache of device memory for every stream it sees.
/// It is of the pool of high priority: the other soon hands a stream out again, perhaps to a
/// capture.
c10::Stream side_stream(c10::Device device, SideStreams::Use use) {
  static std::mutex mutex;
  static std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, SideStreams::Use>, c10::Stream> all;
  const std::scoped_lock lock(mutex);
  const std::tuple key(device.type(), device.index(), use);
  if (const auto known = all.find(key); known != all.end()) return known->second;
  const c10::impl::VirtualGuardImpl backend(device.type());
  return all.emplace(key, backend.getStreamFromGlobalPool(device, /*isHighPriority=*/true))
      .first->second;
}

}  // namespace

int accelerator_count() {
  const auto type = at::getAccelerator();
  // With no GPU, torch counts a made-up one once it has traced with fake tensors, as DTensor does.
  if (!type || (type == c10::kCUDA && !at::hasCUDA())) return 0;
  return at::accelerator::deviceCount();
}

std::vector<c10::Device> devices_in_use() {
  std::vector<c10::Device> devices;
  if (const auto type = at::getAccelerator()) {
    const auto& hooks = at::globalContext().getAcceleratorHooksInterface(type);
    const auto count = static_cast<c10::DeviceIndex>(accelerator_count());
    for (c10::DeviceIndex index = 0; index < count; ++index) {
      if (hooks.hasPrimaryContext(index)) devices.emplace_back(*type, index);
    }
  }
  return devices;
}

const Frontend& frontend() {
  return the_frontend;
}

void set_frontend(const Frontend& given) {
  the_frontend = given;
}

c10::DeviceAllocator* allocator_of(c10::Device device) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  return allocator != nullptr && allocator->initialized() ? allocator : nullptr;
}

std::optional<int64_t> peak_device_bytes() {
  std::optional<int64_t> most;
  for (const c10::Device& device : devices_in_use()) {
    c10::DeviceAllocator* allocator = allocator_of(device);
    if (allocator == nullptr) continue;
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    most = std::max(most.value_or(0),
                    allocator->getDeviceStats(device.index()).allocated_bytes[all].peak);
  }
  return most;
}

c10::Device with_index(c10::Device device) {
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

bool is_capturing() {
  static const bool has_cuda = at::hasCUDA();
  if (!has_cuda) return false;
  const c10::Device device = with_index(c10::kCUDA);
  return at::detail::getCUDAHooks().hasPrimaryContext(device.index()) &&
         cuda::is_capturing(current_stream(device));
}

void require_no_capture(const char* call) {
  if (!is_capturing()) return;
  fail(
      "{} cannot be captured in a CUDA graph, because replaying the graph would skip its CPU-side "
      "work. Call it outside the capture.",
      call);
}

Marker mark_current_streams() {
  std::vector<c10::Stream> streams;
  for (const c10::Device& device : devices_in_use()) streams.push_back(current_stream(device));
  return Marker(streams);
}

bool devices_respond() {
  try {
    return mark_current_streams().passes_in_time();
  } catch (const c10::Error&) {
    return false;
  }
}

Marker::Marker(std::span<const c10::Stream> streams) {
  for (const c10::Stream& stream : streams) {
    const DeviceCall on_device(stream.device());
    auto event = std::make_unique<c10::Event>(stream.device_type());
    event->record(stream);
    events_.emplace_back(event.release(), [](const c10::Event* last) {
      c10::OptionalDeviceGuard there;
      try {
        there.reset_device(last->device());
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the driver may be shut down.
      }
      delete last;
    });
  }
}

bool Marker::passed() const {
  return std::ranges::all_of(events_, [](const auto& event) {
    const DeviceCall on_device(event->device());
    return event->query();
  });
}

bool Marker::wait(const std::function<bool()>& gives_up) const {
  using std::chrono::nanoseconds;
  const auto start = std::chrono::steady_clock::now();
  while (!passed()) {
    if (gives_up && gives_up()) return false;
    const nanoseconds waited = std::chrono::steady_clock::now() - start;
    std::this_thread::sleep_for(std::clamp<nanoseconds>(waited / 20, std::chrono::microseconds(50),
                                                        std::chrono::milliseconds(10)));
  }
  return true;
}

bool Marker::passes_in_time() const {
  static std::mutex mutex;
  static auto* late = new Marker;
  const std::scoped_lock lock(mutex);
  const auto deadline = std::chrono::steady_clock::now() + device_patience;
  try {
    const bool is_known_stuck = !late->passed();
    if (wait([&] { return is_known_stuck || std::chrono::steady_clock::now() > deadline; }))
      return true;
    if (!is_known_stuck) *late = *this;
    return false;
  } catch (const c10::Error&) {
    return false;
  }
}

void Marker::hold(std::span<const c10::Stream> streams) const {
  for (const auto& event : events_) {
    const DeviceCall on_device(event->device());
    for (const c10::Stream& stream : streams) {
      if (stream.device() == event->device()) event->block(stream);
    }
  }
}

SideStreams::SideStreams(std::span<const c10::Device> devices, Use use) {
  for (const c10::Device& device : devices) {
    if (device.is_cpu() || !at::isAccelerator(device.type())) continue;
    if (std::ranges::count(streams_, device, &c10::Stream::device) == 0) {
      streams_.push_back(side_stream(device, use));
    }
  }
}

std::vector<c10::Stream> SideStreams::current() const {
  std::vector<c10::Stream> current;
  current.reserve(streams_.size());
  for (const c10::Stream& side : streams_) current.push_back(current_stream(side.device()));
  return current;
}

Marker SideStreams::run(const std::function<void()>& copies) const {
  std::optional<DeviceCall> on_device;
  if (!streams_.empty()) on_device.emplace(streams_.front().device());
  const c10::MultiStreamGuard on_streams(streams_);
  try {
    copies();
  } catch (...) {
    mark().wait();  // Fence: the caller is about to free what they use.
    throw;
  }
  return mark();
}

c10::DataPtr Pinner::allocate(size_t bytes) {
  if (failed_) return {};
  try {
    const DeviceCall on_device(device_);
    const PreferNumaNode near(node_beside(with_index(device_)));
    return at::globalContext().getPinnedMemoryAllocator(device_.type())->allocate(bytes);
  } catch (const c10::Error& error) {
    if (failed_.exchange(true) || purpose_ == nullptr) return {};
    const std::string_view why = error.what_without_backtrace();
    warn(
        "cannot pin {} more bytes for {} ({}). Continuing with unpinned memory, so copies are "
        "slower and block the training loop. Free some host memory, or raise the container's "
        "limit.",
        bytes, purpose_, why.substr(0, why.find('\n')));
    return {};
  }
}

at::Tensor Pinner::empty(c10::IntArrayRef shape, c10::ScalarType dtype) {
  const size_t bytes = c10::multiply_integers(shape) * c10::elementSize(dtype);
  c10::DataPtr memory = allocate(bytes);
  if (!memory) memory = c10::GetCPUAllocator()->allocate(bytes);
  return tensor_over(std::move(memory), shape, dtype);
}

}  // namespace dlrt
