#include "data/device_feed.h"

namespace dlrt {
namespace {

/// How many batches the loop may be ahead of the device. Each holds device and pinned memory, and
/// a loop that never reads a result would otherwise pile them up without limit.
constexpr size_t max_lead = 4;

}  // namespace

DeviceFeed::DeviceFeed(c10::Device device)
    : device_(device), side_({&device, 1}, SideStreams::Use::Feed) {}

DeviceFeed::Upload DeviceFeed::send(const Batch& host) const {
  Upload upload;
  // Memory that is allocated on the side stream owes nothing to the computation, so the copy
  // need not wait for it.
  upload.arrival = side_.run([&] {
    for (const at::Tensor& tensor : host) {
      upload.batch.push_back(tensor.to(device_, /*non_blocking=*/true));
    }
  });
  return upload;
}

Batch DeviceFeed::receive(Upload upload) {
  const std::vector<c10::Stream> current = side_.current();
  upload.arrival.hold(current);  // Fence: the step reads the batch after it has arrived.
  const c10::impl::VirtualGuardImpl backend(device_.type());
  for (const at::Tensor& tensor : upload.batch) {
    const c10::DataPtr& memory = tensor.storage().data_ptr();
    backend.recordDataPtrOnStream(memory, current[0]);  // Fence: no reuse while the step reads it.
  }

  received_.emplace_back(current);
  if (received_.size() > max_lead) {
    received_.front().wait();  // Fence: bounds the memory.
    received_.pop_front();
  }
  return std::move(upload.batch);
}

}  // namespace dlrt
