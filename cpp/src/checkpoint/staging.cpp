#include "checkpoint/staging.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

namespace dlrt {
namespace {

constexpr size_t largest_slab = size_t{8} << 20;

}  // namespace

Staging::Staging(size_t budget_bytes)
    : slab_bytes_(std::clamp(std::bit_floor(budget_bytes / 8), block_bytes, largest_slab)),
      budget_slabs_(std::max<size_t>(budget_bytes / slab_bytes_, 1)) {}

SideStreams Staging::connect(std::span<const c10::Device> devices) {
  SideStreams side(devices, SideStreams::Use::Checkpoint);
  std::unique_lock lock(mutex_);
  if (side.streams().empty() || pinner_) return side;
  freed_.wait(lock, [&] { return free_.size() == slabs_.size(); });
  free_.clear();
  slabs_.clear();
  pinner_.emplace(side.streams().front().device(), "checkpoints");
  return side;
}

void Staging::allow(size_t slabs) {
  const std::scoped_lock lock(mutex_);
  capacity_ = std::clamp(slabs, capacity_, budget_slabs_);
  freed_.notify_all();
}

Staging::Slab Staging::acquire() {
  std::unique_lock lock(mutex_);
  freed_.wait(lock, [&] { return !free_.empty() || slabs_.size() < capacity_; });
  if (free_.empty()) return {add_slab(), {this}};
  std::byte* slab = free_.back();
  free_.pop_back();
  return {slab, {this}};
}

std::byte* Staging::add_slab() {
  if (c10::DataPtr pinned = pinner_ ? pinner_->allocate(slab_bytes_) : c10::DataPtr()) {
    return static_cast<std::byte*>(std::get<1>(slabs_.emplace_back(std::move(pinned))).get());
  }
  std::byte* slab = std::get<0>(slabs_.emplace_back(allocate_pages(slab_bytes_))).get();
  // Or each fork of a loader's workers would make the next save copy every page on writing to it.
  madvise(slab, slab_bytes_, MADV_DONTFORK);
  return slab;
}

void Staging::clear() {
  const std::scoped_lock lock(mutex_);
  free_.clear();
  slabs_.clear();
  capacity_ = 1;
}

void Staging::GiveBack::operator()(std::byte* slab) const {
  try {
    copies.wait();  // Fence: a slab is not used again while a device copies to or from it.
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed copies nothing more, and says so to the next call that uses it.
  }
  const std::scoped_lock lock(staging->mutex_);
  staging->free_.push_back(slab);
  staging->freed_.notify_all();
}

size_t default_staging_bytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(getpagesize()) / 2;
}

}  // namespace dlrt
