#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <span>
#include <thread>

#include "control.h"
#include "pool.h"

namespace fake {
namespace {

using at::Tensor;

std::atomic<int> copy_delay = 0;
std::atomic<bool> copies_held = false;
std::atomic<int64_t> pending_copies = 0;
std::atomic<int64_t> host_waits = 0;
/// The waits of the fallback are the fake's own, and a real device would have none.
thread_local bool in_fallback = false;

Queue& queue_of(const Tensor& tensor) {
  return Queue::of(current_stream(tensor.device()));
}

void wait_for(Queue& queue) {
  if (!in_fallback) ++host_waits;
  queue.end().wait();
}

/// The same memory as a CPU tensor. Like a kernel's pointer, it does not keep that memory alive.
Tensor raw(const Tensor& tensor) {
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void copy_now(const Tensor& to, const Tensor& from) {
  const auto plain = [](const Tensor& t) {
    return t.is_contiguous() && !t.is_conj() && !t.is_neg();
  };
  if (plain(to) && plain(from) && to.sizes() == from.sizes() && to.dtype() == from.dtype()) {
    std::memmove(to.data_ptr(), from.data_ptr(), to.nbytes());  // Where the sanitizers see it.
  } else {
    to.copy_(from);
  }
}

void cross_the_bus() {
  using std::chrono::milliseconds;
  std::this_thread::sleep_for(milliseconds(copy_delay));
  for (int i = 0; copies_held && i < 20'000; ++i) std::this_thread::sleep_for(milliseconds(1));
  copies_held = false;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (!from.is_cpu() && !to.is_cpu()) {
    if (from.device() != to.device()) queue_of(from).end().wait();
    queue_of(to).add([to = raw(to), from = raw(from)] { copy_now(to, from); });
    if (from.device() != to.device()) queue_of(to).end().wait();
    return to;
  }
  const Tensor& host = from.is_cpu() ? from : to;
  const c10::Stream stream = current_stream((from.is_cpu() ? to : from).device());
  ++pending_copies;
  Queue::of(stream).add([to = raw(to), from = raw(from), slow = !in_fallback] {
    if (slow) cross_the_bus();
    copy_now(to, from);
    --pending_copies;
  });
  if (non_blocking && pinned_memory().holds(host.data_ptr())) {
    pinned_memory().note_use(host.data_ptr(), stream);
  } else {
    wait_for(Queue::of(stream));
  }
  return to;
}

Tensor& fill(Tensor& self, const at::Scalar& value) {
  queue_of(self).add(
      [to = raw(self), value] { copy_now(to, at::empty(to.sizes(), to.options()).fill_(value)); });
  return self;
}

at::Scalar read_value(const Tensor& self) {
  wait_for(queue_of(self));
  return raw(self).item();
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                     std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
             std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(shape, &device_memory(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

/// Keeps no content, which suits its one use: giving an operator's result its shape.
const Tensor& resize(const Tensor& self, at::IntArrayRef shape,
                     std::optional<at::MemoryFormat> format) {
  if (self.sizes() == shape) return self;
  const Tensor fresh = at::empty(shape, self.options(), format);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  self.unsafeGetTensorImpl()->set_sizes_and_strides(shape, fresh.strides(), 0);
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef shape,
                    at::IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return self;
}

Tensor& set_whole_storage(Tensor& self, c10::Storage storage) {
  const auto count = static_cast<int64_t>(storage.nbytes() / self.itemsize());
  return set_storage(self, std::move(storage), 0, {count}, {1});
}

/// The fallback works on the device's own memory, so that it also sees what BatchNorm changes
/// without saying so.
std::vector<Tensor> show_to_cpu(at::TensorList tensors) {
  std::vector<Tensor> shown;
  for (const Tensor& tensor : tensors) {
    if (!tensor.is_cpu()) queue_of(tensor).end().wait();
    shown.push_back(tensor.is_cpu() ? tensor : raw(tensor));
  }
  return shown;
}

Tensor take_from_cpu(const Tensor& from, const Tensor& to) {
  if (from.data_ptr() == to.data_ptr() && from.sizes() == to.sizes()) return to;
  return copy_from(from, resize(to, from.sizes(), std::nullopt), false);
}

const at::Generator& generator_of(c10::DeviceIndex device) {
  static const auto* all =
      new std::array{at::detail::createCPUGenerator(1), at::detail::createCPUGenerator(2)};
  return all->at(device < 0 ? current_device().index() : device);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& formals = op.schema().arguments();
  const auto arguments = std::span(*stack).last(formals.size());
  for (size_t i = 0; i < formals.size(); ++i) {
    if (formals[i].name() == "generator" && arguments[i].isNone()) {
      arguments[i] = generator_of(arguments[0].toTensor().device().index());
    }
  }
  const bool outer = std::exchange(in_fallback, true);
  const auto restore = c10::make_scope_exit([&] { in_fallback = outer; });
  at::native::cpu_fallback(op, stack);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return device_memory().has_served(device);
  }
  bool isPinnedPtr(const void* address) const override { return pinned_memory().holds(address); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generator_of(device);
  }
};

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("fake");
  c10::SetAllocator(device_type, &device_memory());
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy_from);
  library.impl("fill_.Scalar", fill);
  library.impl("_local_scalar_dense", read_value);
  library.impl("_to_cpu", show_to_cpu);
  library.impl("_copy_from_and_resize", take_from_cpu);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace fake

void fake_reset() {
  fake::copies_held = false;
  fake::copy_delay = 0;
  fake_synchronize();
  fake::host_waits = 0;
  fake_limit_pinning(-1);
}

void fake_seed(uint64_t seed) {
  for (c10::DeviceIndex device = 0; device < fake::device_count; ++device) {
    at::Generator(fake::generator_of(device)).set_current_seed(seed + device + 1);
  }
}

void fake_delay_copies(int milliseconds) {
  fake::copy_delay = milliseconds;
}

void fake_hold_copies(bool held) {
  fake::copies_held = held;
}

int64_t fake_pending_copies() {
  return fake::pending_copies;
}

int64_t fake_host_waits() {
  return fake::host_waits;
}
