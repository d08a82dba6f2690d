#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "dlrt/source.h"

namespace dlrt::data {

/// Downloaded pieces of objects, a file each, in a directory that never holds more than its limit.
/// The one that was used longest ago goes first. Any threads and processes may share it, and be
/// killed at any moment. Nothing is synced, so it starts empty after a reboot.
class DiskCache {
 public:
  /// Refuses a limit below `least_bytes`.
  DiskCache(const CacheOptions& options, uint64_t least_bytes);

  /// `name` is a hash of what the piece holds. Nothing if it is not there.
  std::optional<std::string> read(const std::string& name, uint64_t offset, uint64_t bytes) const;
  /// Calls `download` unless the piece is there, or another process brings it meanwhile.
  void fetch(const std::string& name, const std::function<std::string()>& download,
             const std::stop_token& stop) const;

  /// What a file of that size counts as.
  static uint64_t footprint(uint64_t bytes);

 private:
  /// Deletes the oldest until at most `most` bytes are left, and returns how many are.
  uint64_t evict(uint64_t most) const;
  /// Calls `change` with the bytes in use, under the directory's lock.
  void with_ledger(
      const std::function<void(uint64_t used, const std::function<void(uint64_t)>& record)>& change)
      const;
  std::filesystem::path file_of(const std::string& name) const;

  std::filesystem::path directory_;
  uint64_t limit_ = 0;
};

}  // namespace dlrt::data
