#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <vector>

#include "dlrt/source.h"
#include "support/device.h"

namespace dlrt {

/// Memory for one field of a loader's batches. A buffer comes back when the last tensor that uses
/// it has gone, which may be after the loader has. Thread safe.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// It keeps at most `spare` unused buffers, each of `rows` samples.
  BufferPool(data::Field field, int64_t rows, size_t spare);

  /// An uninitialised tensor of `rows` samples. Never waits: if all buffers are held, it makes one.
  /// It is pinned if `pinner` is not null, and can pin.
  at::Tensor take(int64_t rows, Pinner* pinner);

 private:
  struct Loan;

  data::Field field_;
  size_t buffer_bytes_;
  size_t spare_;
  std::mutex mutex_;
  std::vector<c10::DataPtr> free_;
};

}  // namespace dlrt
