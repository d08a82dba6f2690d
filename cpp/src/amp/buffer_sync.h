#pragma once

#include "dlrt/mixed_precision.h"

namespace dlrt {

/// Gives each micro-batch the buffers that its global batch began with, whichever others the rank
/// has run. Running statistics then move by the mean of the micro-batches' changes, and any other
/// buffer becomes what micro-batch 0 made of it.
class BufferSync {
 public:
  explicit BufferSync(const MixedPrecisionOptions& options) : options_(options) {}

  /// Before a global batch.
  void begin();
  /// After a forward pass: how it has changed the statistics, end to end; or an undefined tensor.
  at::Tensor changes() const;
  /// After a backward pass, which may still need them as they are.
  void rewind(const MicroBatch& micro);
  /// Every rank calls it, with the mean of the `changes`.
  void end(const at::Tensor& mean_changes);

 private:
  const MixedPrecisionOptions& options_;
  std::vector<at::Tensor> statistics_;
  at::Tensor statistics_before_;  ///< End to end.
  std::vector<at::Tensor> others_before_;
  std::vector<at::Tensor> others_after_;  ///< This rank's first micro-batch.
};

/// Overwrites `tensors` with those of rank 0.
void broadcast_all(const std::vector<at::Tensor>& tensors, const Parallelism& parallelism);

}  // namespace dlrt
