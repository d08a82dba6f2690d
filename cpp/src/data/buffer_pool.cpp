#include "data/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>

namespace dlrt {

struct BufferPool::Loan {
  std::shared_ptr<BufferPool> pool;
  c10::DataPtr buffer;

  static void repay(void* context) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
    BufferPool& pool = *loan->pool;
    const std::scoped_lock lock(pool.mutex_);
    if (pool.free_.size() < pool.spare_) pool.free_.push_back(std::move(loan->buffer));
  }
};

BufferPool::BufferPool(data::Field field, int64_t rows, size_t spare)
    : field_(std::move(field)),
      row_bytes_(c10::multiply_integers(field_.shape) * c10::elementSize(field_.dtype)),
      buffer_bytes_(row_bytes_ * rows),
      spare_(spare) {}

at::Tensor BufferPool::take(int64_t rows) {
  auto loan = std::make_unique<Loan>(Loan{shared_from_this(), {}});
  if (const std::scoped_lock lock(mutex_); !free_.empty()) {
    loan->buffer = std::move(free_.back());
    free_.pop_back();
  }
  if (!loan->buffer) loan->buffer = c10::GetCPUAllocator()->allocate(buffer_bytes_);

  void* data = loan->buffer.get();
  c10::Storage storage({}, row_bytes_ * rows, {data, loan.release(), Loan::repay, c10::kCPU},
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKey::CPU, c10::scalarTypeToTypeMeta(field_.dtype));
  c10::SmallVector<int64_t, 5> shape{rows};
  shape.append(field_.shape.begin(), field_.shape.end());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace dlrt
