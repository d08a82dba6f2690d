#include "data/buffer_pool.h"

#include <c10/core/CPUAllocator.h>

namespace dlrt {

struct BufferPool::Loan {
  std::shared_ptr<BufferPool> pool;
  size_t bytes = 0;
  c10::DataPtr buffer;

  static void repay(void* context) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
    BufferPool& pool = *loan->pool;
    const std::scoped_lock lock(pool.mutex_);
    pool.free_.emplace(loan->bytes, std::move(loan->buffer));
    if (pool.free_.size() > pool.spare_) pool.free_.erase(pool.free_.begin());
  }
};

c10::DataPtr BufferPool::take(size_t bytes, size_t spare) {
  auto loan = std::make_unique<Loan>(Loan{shared_from_this(), bytes, {}});
  {
    const std::scoped_lock lock(mutex_);
    spare_ = std::max(spare_, spare);
    // A kept batch must not hold on to much more memory than it uses.
    if (const auto fit = free_.lower_bound(bytes); fit != free_.end() && fit->first <= 2 * bytes) {
      // The one that came back last is the likeliest to be in the cache.
      auto node = free_.extract(std::prev(free_.upper_bound(fit->first)));
      loan->bytes = node.key();
      loan->buffer = std::move(node.mapped());
    }
  }
  if (!loan->buffer) loan->buffer = c10::GetCPUAllocator()->allocate(bytes);
  void* data = loan->buffer.get();
  return {data, loan.release(), Loan::repay, c10::kCPU};
}

}  // namespace dlrt
