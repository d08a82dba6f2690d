#pragma once

#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "support/device.h"
#include "support/memory.h"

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

  size_t slab_bytes() const { return slab_bytes_; }
  size_t budget_slabs() const { return budget_slabs_; }

  /// The streams that copy for tensors on `devices`. The first time that there are any, it waits
  /// until no slab is in use, and changes to pinned memory.
  SideStreams connect(std::span<const c10::Device> devices);
  /// Lets the pool grow to `slabs`, as far as the budget allows.
  void allow(size_t slabs);
  /// Waits for a free slab if the pool may not grow.
  Slab acquire();
  /// Gives up the memory. No slab may be in use.
  void clear();

 private:
  std::byte* add_slab();

  size_t slab_bytes_;
  size_t budget_slabs_;

  std::mutex mutex_;
  std::condition_variable freed_;
  size_t capacity_ = 1;
  std::optional<Pinner> pinner_;
  std::vector<std::variant<Pages, c10::DataPtr>> slabs_;
  std::vector<std::byte*> free_;
};

/// Half of the host's memory.
size_t default_staging_bytes();

}  // namespace dlrt
