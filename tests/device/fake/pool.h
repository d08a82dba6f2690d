#pragma once

#include <c10/core/Allocator.h>

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "streams.h"

namespace fake {

/// A caching allocator, for a device's memory or for pinned memory. A freed block goes to the next
/// request of its size and stream, as soon as the streams that `note_use` named have passed the
/// moment at which it was freed.
class Pool final : public c10::Allocator {
 public:
  explicit Pool(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;

  bool holds(const void* address);
  /// As in torch, only the address at which a block starts is recognised.
  void note_use(const void* address, const c10::Stream& stream);

  void limit(int64_t allocations);
  int64_t take_peak(int device);
  bool has_served(int device);

 private:
  struct Block {
    Pool* pool = nullptr;
    std::byte* data = nullptr;
    size_t bytes = 0;
    std::optional<c10::Stream> home;
    std::vector<c10::Stream> users;
    std::vector<Queue::Point> busy;
  };
  struct Usage {
    int64_t now = 0;
    int64_t peak = 0;
    bool served = false;
  };

  static void release(void* context);
  void count(const Block& block, int sign);

  bool pinned_;
  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
  std::vector<Block*> free_;
  std::vector<Block*> waiting_;
  int64_t allowed_ = -1;
  std::array<Usage, device_count> usage_{};
};

Pool& device_memory();
Pool& pinned_memory();

}  // namespace fake
