#include "checkpoint/save/staging.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "distributed/start.h"
#include "host/cgroups.h"

namespace dlrt {
namespace {

constexpr size_t usual_slab = size_t{8} << 20;
constexpr size_t largest_slab = size_t{128} << 20;
/// A stream queues about 1,000 operations before it makes the host wait, and a slab takes two. This
/// many for a model leave room for an optimizer's state of four times its size.
constexpr size_t most_model_slabs = 96;

}  // namespace

Staging::Staging(size_t budget_bytes) : budget_bytes_(budget_bytes) {
  set_slab_size(usual_slab);
}

void Staging::set_slab_size(size_t wanted) {
  slab_bytes_ = std::clamp(std::bit_floor(budget_bytes_ / 8), block_bytes, wanted);
  budget_slabs_ = std::max<size_t>(budget_bytes_ / slab_bytes_, 1);
}

SideStreams Staging::connect(std::span<const c10::Device> devices, size_t bytes) {
  SideStreams side(devices, SideStreams::Use::Checkpoint);
  std::unique_lock lock(mutex_);
  if (side.streams().empty() || pinner_) return side;
  while (!freed_.wait_for(lock, std::chrono::milliseconds(20),
                          [&] { return free_.size() == unpinned_.size(); })) {
    lock.unlock();
    recall_();
    lock.lock();
  }
  free_.clear();
  unpinned_.clear();
  expected_ = 0;
  capacity_ = 1;
  set_slab_size(std::clamp(std::bit_ceil(bytes / most_model_slabs), usual_slab, largest_slab));
  pinner_.emplace(side.streams().front().device(), "checkpoints");
  return side;
}

void Staging::expect(size_t slabs) {
  const std::scoped_lock lock(mutex_);
  expected_ = std::clamp(slabs, expected_, budget_slabs());
  capacity_ = std::max(capacity_, expected_);
  freed_.notify_all();
}

void Staging::pin_ahead() {
  if (const std::scoped_lock lock(mutex_); !wants_pinning()) return;
  pinning_.add([this] {
    std::unique_lock lock(mutex_);
    while (wants_pinning()) add_pinned_slab(lock);
  });
}

void Staging::allow(size_t slabs) {
  const std::scoped_lock lock(mutex_);
  capacity_ = std::clamp(slabs, capacity_, budget_slabs());
  freed_.notify_all();
}

Staging::Slab Staging::acquire() {
  std::unique_lock lock(mutex_);
  while (free_.empty()) {
    if (pinned_count_ + unpinned_.size() >= capacity_) {
      lock.unlock();
      recall_();
      lock.lock();
      // Not for long, since an earlier save may yet lend its slabs.
      freed_.wait_for(lock, std::chrono::milliseconds(20), [&] { return !free_.empty(); });
    } else if (wants_pinning()) {
      add_pinned_slab(lock);
    } else {
      free_.push_back(unpinned_.emplace_back(allocate_pages(slab_bytes_)).get());
      // Or each fork of a loader's workers would make the next save copy every page it writes to.
      madvise(free_.back(), slab_bytes_, MADV_DONTFORK);
    }
  }
  std::byte* slab = free_.back();
  free_.pop_back();
  return {slab, {this}};
}

void Staging::add_pinned_slab(std::unique_lock<std::mutex>& lock) {
  ++pinned_count_;
  lock.unlock();
  c10::DataPtr slab = pinner_ ? pinner_->allocate(slab_bytes_) : c10::DataPtr();
  lock.lock();
  if (slab) {
    free_.push_back(static_cast<std::byte*>(pinned_.emplace_back(std::move(slab)).get()));
  } else {
    --pinned_count_;
    pinning_failed_ = true;
  }
  freed_.notify_all();
}

void Staging::trim() {
  recall_();
  const std::scoped_lock lock(mutex_);
  capacity_ = std::max<size_t>(expected_, 1);
  unpinned_.resize(pinner_ ? 0 : std::min(unpinned_.size(), capacity_));
  free_.clear();
  for (const Pages& slab : unpinned_) free_.push_back(slab.get());
  for (const c10::DataPtr& slab : pinned_) free_.push_back(static_cast<std::byte*>(slab.get()));
}

void Staging::clear() {
  recall_();
  std::unique_lock lock(mutex_);
  expected_ = 0;
  lock.unlock();
  pinning_.drain();
  lock.lock();
  // A stream that was stuck may yet copy into these, so nobody else may have them.
  if (gives_up_.exchange(false)) {
    for (c10::DataPtr& slab : pinned_) slab.release_context();
  }
  free_.clear();
  pinned_.clear();
  unpinned_.clear();
  pinned_count_ = 0;
  capacity_ = 1;
}

void Staging::GiveBack::operator()(std::byte* slab) const {
  const auto gives_up = [&] { return staging->gives_up_.load(); };
  try {
    copies.wait(gives_up);  // Fence: a slab is not used again while a device copies to or from it.
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed copies nothing more, and says so to the next call that uses it.
  }
  const std::scoped_lock lock(staging->mutex_);
  staging->free_.push_back(slab);
  staging->freed_.notify_all();
}

size_t default_staging_bytes() {
  return static_cast<size_t>(usable_memory("/") / 2 / ranks_on_node());
}

}  // namespace dlrt
