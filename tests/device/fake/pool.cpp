#include "pool.h"

#include <algorithm>
#include <cstring>

#include "control.h"

namespace fake {

c10::DataPtr Pool::allocate(size_t bytes) {
  const c10::Device device = pinned_ ? c10::Device(c10::kCPU) : current_device();
  if (bytes == 0) return {nullptr, device};
  const auto home = pinned_ ? std::nullopt : std::optional(current_stream(device));
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(allowed_ != 0, "fake error: out of memory\nA second line, as CUDA's errors have.");
  --allowed_;

  std::erase_if(waiting_, [&](Block* block) {
    if (!std::ranges::all_of(block->busy, &Queue::Point::passed)) return false;
    count(*block, -1);
    free_.push_back(block);
    return true;
  });
  const auto fits = [&](const Block* block) {
    return block->bytes == bytes && block->home == home;
  };
  Block* block = nullptr;
  if (const auto found = std::find_if(free_.rbegin(), free_.rend(), fits); found != free_.rend()) {
    block = *found;
    free_.erase(std::next(found).base());
  } else {
    // CUDA aligns a small block to 512 bytes, which is too little for direct I/O on some disks.
    // This is worse, so that every disk shows it.
    const size_t skew = bytes < (1 << 20) ? 64 : 0;
    std::byte* data = new (std::align_val_t{4096}) std::byte[skew + bytes] + skew;
    block = &(blocks_[data] = {this, data, bytes, home});
    std::memset(data, 0xff, bytes);
  }
  if (pinned_) std::memset(block->data, 0xff, bytes);
  count(*block, 1);
  return {block->data, block, release, device};
}

void Pool::release(void* context) {
  auto& block = *static_cast<Block*>(context);
  const std::scoped_lock lock(block.pool->mutex_);
  block.busy.clear();
  for (const c10::Stream& user : std::exchange(block.users, {})) {
    block.busy.push_back(Queue::of(user).end());
  }
  if (block.busy.empty()) block.pool->count(block, -1);
  (block.busy.empty() ? block.pool->free_ : block.pool->waiting_).push_back(&block);
}

void Pool::count(const Block& block, int sign) {
  Usage& usage = usage_.at(block.home ? block.home->device_index() : 0);
  usage.now += sign * static_cast<int64_t>(block.bytes);
  usage.peak = std::max(usage.peak, usage.now);
  usage.served = usage.served || sign > 0;
}

void Pool::copy_data(void* to, const void* from, size_t bytes) const {
  std::memcpy(to, from, bytes);
}

bool Pool::holds(const void* address) {
  const std::scoped_lock lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return false;
  const Block& block = std::prev(after)->second;
  return address < block.data + block.bytes;
}

void Pool::note_use(const void* address, const c10::Stream& stream) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = blocks_.find(address); found != blocks_.end()) {
    found->second.users.push_back(stream);
  }
}

void Pool::limit(int64_t allocations) {
  const std::scoped_lock lock(mutex_);
  allowed_ = allocations;
}

int64_t Pool::take_peak(int device) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(usage_.at(device).peak, usage_.at(device).now);
}

bool Pool::has_served(int device) {
  const std::scoped_lock lock(mutex_);
  return usage_.at(device).served;
}

Pool& device_memory() {
  static auto* pool = new Pool(false);
  return *pool;
}

Pool& pinned_memory() {
  static auto* pool = new Pool(true);
  return *pool;
}

}  // namespace fake

void fake_limit_pinning(int64_t allocations) {
  fake::pinned_memory().limit(allocations);
}

int64_t fake_take_peak_bytes(int device) {
  return fake::device_memory().take_peak(device);
}
