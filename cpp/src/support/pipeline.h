#pragma once

#include <cstddef>
#include <functional>
#include <limits>

namespace dlrt {

/// Takes numbered pieces through up to three stages. The threads that wait for the disk do nothing
/// else, so the disk never waits for a hash or a copy.
struct Pipeline {
  using Stage = std::function<void(size_t piece)>;

  size_t pieces = 0;
  size_t window = std::numeric_limits<size_t>::max();  ///< The most pieces under way at once.
  size_t compute_threads = 1;
  size_t transfer_threads = 4;  ///< Enough requests in flight for a local NVMe drive, and for EBS.

  Stage transfer;  ///< Several pieces at once.
  Stage digest;    ///< Then one at a time, in order.
  Stage finish;    ///< Then, if set, several at once.
  /// Called while an exception is being handled, to release a `transfer` that is waiting.
  std::function<void()> on_failure;
  /// The calling thread then only watches for Ctrl-C, which no other thread can see.
  bool is_interruptible = false;

  /// Returns when all are through, or rethrows the first exception.
  void run() const;
};

}  // namespace dlrt
