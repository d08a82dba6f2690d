#pragma once

#include <chrono>
#include <mutex>
#include <unordered_map>

#include "streaming/disk_cache.h"

namespace dlrt::data {

struct MappedPiece {
  DiskCache::Extent extent;
  Pages pages;
};

/// Pieces of the cache that stay mapped between reads, since opening a file costs more than a small
/// sample does. An evicted file takes up the disk until it is let go, so that happens after its
/// last sample, and soon in any case. Thread safe.
class MappedPieces {
 public:
  /// Null if it is not mapped. This counts as the read of a sample.
  std::shared_ptr<const MappedPiece> take(int64_t name) {
    const std::scoped_lock lock(mutex_);
    const auto found = pieces_.find(name);
    if (found == pieces_.end()) return nullptr;
    std::shared_ptr<const MappedPiece> piece = found->second.piece;
    if (--found->second.reads == 0) pieces_.erase(found);
    return piece;
  }

  /// For so many more `reads`.
  void keep(int64_t name, std::shared_ptr<const MappedPiece> piece, int64_t reads) {
    const std::scoped_lock lock(mutex_);
    if (reads > 0 && pieces_.size() < most_pieces) pieces_[name] = {std::move(piece), reads};
  }

  void drop_old() {
    const auto now = std::chrono::steady_clock::now();
    const std::scoped_lock lock(mutex_);
    if (now - since_ < longest) return;
    pieces_.clear();
    since_ = now;
  }

 private:
  static constexpr size_t most_pieces = 2048;
  static constexpr std::chrono::milliseconds longest{250};

  struct Kept {
    std::shared_ptr<const MappedPiece> piece;
    int64_t reads = 0;
  };

  std::mutex mutex_;
  std::unordered_map<int64_t, Kept> pieces_;
  std::chrono::steady_clock::time_point since_;
};

}  // namespace dlrt::data
