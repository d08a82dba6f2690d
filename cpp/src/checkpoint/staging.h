#pragma once

#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "support/memory.h"

namespace dlrt {

/// Equal slabs of memory that all tensor data passes through, kept from one save to the next.
/// Thread safe. It must outlive its slabs.
class Staging {
  struct GiveBack {
    Staging* staging;
    void operator()(std::byte* slab) const;
  };

 public:
  using Slab = std::unique_ptr<std::byte, GiveBack>;

  explicit Staging(size_t budget_bytes);

  size_t slab_bytes() const { return slab_bytes_; }
  size_t budget_slabs() const { return budget_slabs_; }

  /// Lets the pool grow to `slabs`, as far as the budget allows.
  void allow(size_t slabs);
  /// Waits for a free slab if the pool may not grow.
  Slab acquire();
  /// Returns the memory to the system. No slab may be in use.
  void clear();

 private:
  size_t slab_bytes_;
  size_t budget_slabs_;

  std::mutex mutex_;
  std::condition_variable freed_;
  size_t capacity_ = 1;
  std::vector<Pages> slabs_;
  std::vector<std::byte*> free_;
};

/// Half of the host's memory.
size_t default_staging_bytes();

}  // namespace dlrt
