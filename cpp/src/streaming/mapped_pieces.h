#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "streaming/disk_cache.h"

namespace dlrt::data {

struct MappedPiece {
  DiskCache::Extent extent;
  Pages pages;
  std::atomic<int64_t> unread;  ///< Of its samples.
};

/// Pieces of the cache that stay mapped between reads, since opening a file costs more than a small
/// sample does. An evicted file takes up the disk until it is let go, so that happens after its
/// last sample, and soon in any case. Thread safe.
class MappedPieces {
 public:
  std::shared_ptr<MappedPiece> find(int64_t name) {
    const std::scoped_lock lock(mutex_);
    const auto found = pieces_.find(name);
    return found == pieces_.end() ? nullptr : found->second;
  }

  /// Returns true if it is the first since `drop_all`, which the caller must then call soon.
  [[nodiscard]] bool keep(int64_t name, std::shared_ptr<MappedPiece> piece) {
    const std::scoped_lock lock(mutex_);
    if (pieces_.size() < most_pieces) pieces_[name] = std::move(piece);
    return !std::exchange(is_due_, true);
  }

  void drop(int64_t name) {
    const std::scoped_lock lock(mutex_);
    pieces_.erase(name);
  }

  void drop_all() {
    const std::scoped_lock lock(mutex_);
    pieces_.clear();
    is_due_ = false;
  }

 private:
  static constexpr size_t most_pieces = 2048;

  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<MappedPiece>> pieces_;
  bool is_due_ = false;
};

}  // namespace dlrt::data
