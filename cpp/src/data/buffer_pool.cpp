#include "data/buffer_pool.h"

#include "support/host_tensor.h"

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
      buffer_bytes_(rows * c10::multiply_integers(field_.shape) * c10::elementSize(field_.dtype)),
      spare_(spare) {}

at::Tensor BufferPool::take(int64_t rows, Pinner* pinner) {
  c10::SmallVector<int64_t, 5> shape{rows};
  shape.append(field_.shape.begin(), field_.shape.end());
  // Only torch's own pool knows when a device has finished reading a buffer.
  if (c10::DataPtr pinned = pinner != nullptr ? pinner->allocate(buffer_bytes_) : c10::DataPtr()) {
    return tensor_over(std::move(pinned), shape, field_.dtype);
  }

  auto loan = std::make_unique<Loan>(Loan{shared_from_this(), {}});
  if (const std::scoped_lock lock(mutex_); !free_.empty()) {
    loan->buffer = std::move(free_.back());
    free_.pop_back();
  }
  if (!loan->buffer) loan->buffer = c10::GetCPUAllocator()->allocate(buffer_bytes_);

  void* data = loan->buffer.get();
  return tensor_over({data, loan.release(), Loan::repay, c10::kCPU}, shape, field_.dtype);
}

}  // namespace dlrt
