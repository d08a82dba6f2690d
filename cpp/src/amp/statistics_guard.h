#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace dlrt {

/// Keeps running statistics finite. An overflow in a forward pass reaches BatchNorm's statistics
/// at once, so skipping the update does not undo it, and they would stay NaN for good.
class StatisticsGuard {
 public:
  /// Gives each element that is not finite its value from the last call. Waits for no device.
  void mend(const std::vector<at::Tensor>& statistics);

  /// All the statistics as of the last call, end to end; undefined before the first.
  at::Tensor backup;
};

}  // namespace dlrt
