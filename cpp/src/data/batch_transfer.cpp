#include "data/batch_transfer.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include "support/host_tensor.h"
#include "support/report.h"

namespace dlrt {

BatchTransfer::BatchTransfer(const LoaderOptions& options)
    : device_(options.device),
      pin_memory_(options.pin_memory),
      batches_in_use_(options.num_workers * options.prefetch_factor + 3) {}

void BatchTransfer::connect() {
  if (connected_) return;
  const bool to_accelerator = !device_.is_cpu() && at::isAccelerator(device_.type());
  const auto type = to_accelerator || pin_memory_ ? at::getAccelerator() : std::nullopt;
  const int count = type ? accelerator_count() : 0;
  if (to_accelerator) {
    const int usable = type == device_.type() ? count : 0;
    require(std::max<int>(device_.index(), 0) < usable,
            "the loader's device is {}, but torch sees {} device(s) of that type. Pass "
            "device=dlrt.init().device.",
            device_.str(), usable);
    device_ = with_index(device_);
    feed_.emplace(device_);
  }
  if (type && count > 0) {
    pinner_.emplace(to_accelerator ? device_ : with_index(*type), "the loader's batches");
  }
  connected_ = true;
}

Batch BatchTransfer::allocate(std::span<const data::Field> tensors) {
  Batch batch;
  batch.reserve(tensors.size());
  for (const auto& [dtype, shape] : tensors) {
    const size_t bytes = c10::multiply_integers(shape) * c10::elementSize(dtype);
    // Only torch's own pool knows when a device has finished reading a buffer.
    c10::DataPtr memory = pinner_ ? pinner_->allocate(bytes) : c10::DataPtr();
    if (!memory) memory = pool_->take(bytes, batches_in_use_ * tensors.size());
    batch.push_back(tensor_over(std::move(memory), shape, dtype));
  }
  return batch;
}

Batch BatchTransfer::read(const data::Source& source, std::span<const data::Sample> samples) {
  std::vector<data::Field> fields = source.fields();
  for (data::Field& field : fields) field.shape.insert(field.shape.begin(), std::ssize(samples));
  Batch batch = allocate(fields);
  c10::SmallVector<std::byte*, 4> buffers;
  for (const at::Tensor& tensor : batch) {
    buffers.push_back(static_cast<std::byte*>(tensor.mutable_data_ptr()));
  }
  source.read(samples, buffers);
  return batch;
}

DeviceFeed::Upload BatchTransfer::send(Batch host) {
  for (at::Tensor& tensor : host) {
    if (!pinner_ || tensor.numel() == 0) continue;
    if (at::globalContext().isPinnedPtr(tensor.storage().data())) continue;
    c10::DataPtr memory = pinner_->allocate(tensor.nbytes());
    if (!memory) continue;
    const at::Tensor pinned = tensor_over(std::move(memory), tensor.sizes(), tensor.scalar_type());
    if (tensor.is_non_overlapping_and_dense()) pinned.as_strided_(tensor.sizes(), tensor.strides());
    tensor = pinned.copy_(tensor);
  }
  return feed_ ? feed_->send(host) : DeviceFeed::Upload{std::move(host)};
}

Batch BatchTransfer::receive(DeviceFeed::Upload upload) {
  if (feed_) return feed_->receive(std::move(upload));
  if (!device_.is_cpu()) {
    for (at::Tensor& tensor : upload.batch) tensor = tensor.to(device_);
  }
  return std::move(upload.batch);
}

}  // namespace dlrt
