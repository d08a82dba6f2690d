#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "dlrt/source.h"
#include "support/memory.h"

namespace dlrt::data {

/// Downloaded pieces of objects, a file each, in a directory that never holds more than its limit.
/// The one that was used longest ago goes first. Any threads and processes may share it, and be
/// killed at any moment. Nothing is synced, so it starts empty after a reboot.
class DiskCache {
 public:
  /// Some bytes of an object.
  struct Extent {
    uint64_t version = 0;  ///< A hash of the object's URL and ETag.
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };
  using Download = std::function<void(uint64_t offset, std::span<char> into)>;

  /// Refuses a limit below `least_bytes`.
  DiskCache(const StreamOptions& options, uint64_t least_bytes);

  /// Null if it is not there. Its space on the disk is not freed while it is mapped.
  Pages map(const Extent& piece) const;
  /// Downloads those of one object's `pieces` that are not there, and that no other process brings
  /// meanwhile. Neighbours come in one request.
  void fetch(std::vector<Extent> pieces, const Download& download,
             const std::stop_token& stop) const;

  const std::filesystem::path& directory() const { return directory_; }
  uint64_t limit() const { return limit_; }

  /// What a file of that size counts as.
  static uint64_t footprint(uint64_t bytes);

 private:
  class Ledger;

  /// Deletes the oldest until at most `most` bytes are left, and returns how many are.
  uint64_t evict(uint64_t most) const;
  /// Takes the directory's lock, and returns the bytes in use.
  uint64_t enter(Ledger& ledger) const;
  /// `content` starts with the first of them.
  void store(std::span<const Extent> pieces, std::string_view content) const;
  std::string file_of(const Extent& piece) const;

  std::filesystem::path directory_;
  uint64_t limit_ = 0;
};

}  // namespace dlrt::data
