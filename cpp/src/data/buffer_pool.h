#pragma once

#include <c10/core/Allocator.h>

#include <map>
#include <memory>
#include <mutex>

namespace dlrt {

/// Memory for a loader's batches, which is kept so that its pages need no faulting in. A buffer
/// comes back when the last tensor that uses it has gone, which may be after the loader has.
/// Thread safe.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// Never waits: if no unused buffer fits, it makes one. The pool keeps the `spare` largest.
  c10::DataPtr take(size_t bytes, size_t spare);

 private:
  struct Loan;

  std::mutex mutex_;
  size_t spare_ = 0;
  std::multimap<size_t, c10::DataPtr> free_;
};

}  // namespace dlrt
