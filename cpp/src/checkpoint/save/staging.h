#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "support/device.h"
#include "support/memory.h"
#include "support/work_queue.h"

namespace dlrt {

/// Equal slabs of memory that all tensor data passes through, kept from one save to the next.
/// Their size is a power of two, so torch's pinned pool wastes nothing on them.
/// Thread safe. It must outlive its slabs.
class Staging {
  struct GiveBack {
    Staging* staging;
    Marker copies;
    void operator()(std::byte* slab) const;
  };

 public:
  using Slab = std::unique_ptr<std::byte, GiveBack>;

  /// The end of a device's copies to or from the slab. Letting go of the slab waits for it.
  static Marker& copies_of(Slab& slab) { return slab.get_deleter().copies; }

  explicit Staging(size_t budget_bytes);
  ~Staging() { clear(); }

  size_t slab_bytes() const { return slab_bytes_; }
  size_t budget_slabs() const { return budget_slabs_; }

  /// The streams that copy for tensors on `devices`. The first time that there are any, it waits
  /// until no slab is in use, and changes to pinned slabs of a size that suits a state of `bytes`.
  SideStreams connect(std::span<const c10::Device> devices, size_t bytes = 0);
  /// Says how many slabs a save takes. The pool may grow to that, and only so many are pinned.
  void expect(size_t slabs);
  /// Pins those in the background.
  void pin_ahead();
  /// Lets the pool grow to `slabs` until the next `trim`, as far as the budget allows.
  void allow(size_t slabs);
  /// Waits for a free slab if the pool may not grow.
  Slab acquire();

  /// `recall` makes whatever has borrowed slabs give them up. It is called, with no lock held,
  /// before anything waits for slabs or frees them. Only while no slab is in use.
  void set_recall(std::function<void()> recall) { recall_ = std::move(recall); }

  /// From now until `clear`, letting go of a slab does not wait for a device.
  void give_up_waiting() { gives_up_ = true; }

  // No slab may be in use during these.

  /// Gives up the memory that a save does not need.
  void trim();
  /// Gives up all of it.
  void clear();

 private:
  bool wants_pinning() const { return pinner_ && !pinning_failed_ && pinned_count_ < expected_; }
  /// Lets go of the lock meanwhile.
  void add_pinned_slab(std::unique_lock<std::mutex>& lock);

  void set_slab_size(size_t wanted);

  std::function<void()> recall_ = [] {};
  size_t budget_bytes_;
  std::atomic<size_t> slab_bytes_;
  std::atomic<size_t> budget_slabs_;
  std::atomic<bool> gives_up_ = false;

  std::mutex mutex_;
  std::condition_variable freed_;
  size_t expected_ = 0;
  size_t capacity_ = 1;
  std::optional<Pinner> pinner_;
  bool pinning_failed_ = false;
  size_t pinned_count_ = 0;  ///< With those that are being pinned.
  std::vector<c10::DataPtr> pinned_;
  std::vector<Pages> unpinned_;
  std::vector<std::byte*> free_;

  WorkQueue pinning_{"dlrt-pin"};
};

/// Half of the memory that the process may use, divided among the node's ranks.
size_t default_staging_bytes();

}  // namespace dlrt
