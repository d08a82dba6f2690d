#pragma once

#include "amp/buffer_sync.h"
#include "amp/gradient_sum.h"
#include "amp/window.h"

namespace dlrt {

/// The accumulation window when it is a loader's global batch. Nothing that it computes depends on
/// the number of ranks, but for the order in which FSDP adds the gradients of a sharded model.
class GlobalWindow {
 public:
  /// Every rank calls it. It gives them all the replicated `parameters` and buffers of rank 0.
  GlobalWindow(const MixedPrecisionOptions& options, const std::vector<at::Tensor>& parameters,
               c10::Device device);
  GlobalWindow(const GlobalWindow&) = delete;

  bool is_open() const { return is_open_; }
  const at::Tensor& loss() const { return loss_; }

  /// Runs the backward pass of the micro-batch that the loader gave last. After the rank's last, it
  /// leaves the (still scaled) gradient of the weighted mean loss in the parameters, and returns
  /// it.
  std::optional<LocalGradients> add(const std::vector<at::Tensor>& parameters,
                                    const at::Tensor& loss, const std::optional<at::Tensor>& weight,
                                    GradScaler& scaler);

 private:
  void note_delivery(const MicroBatch& micro);
  void seed(int64_t number) const;
  /// The micro-batch's weight, its weighted loss, its share of the samples, and that share of the
  /// statistics' changes. All are 0 if the weight is.
  at::Tensor totals_of(const at::Tensor& loss, const at::Tensor& weight) const;
  /// These give the sum of `totals` once the global batch is whole.
  at::Tensor add_replicated(const std::vector<at::Tensor>& parameters, const at::Tensor& share,
                            const at::Tensor& totals);
  at::Tensor add_sharded(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                         const at::Tensor& weight, const at::Tensor& totals, GradScaler& scaler);

  const MixedPrecisionOptions& options_;
  const c10::Device device_;  ///< Where the model computes.
  BufferSync buffers_;
  std::optional<GradientSum> replicated_;
  std::optional<Window> sharded_;
  at::Tensor sharded_totals_;

  MicroBatch micro_;
  int64_t deliveries_ = 0;  ///< Since the last backward pass, in the same loop.
  bool is_open_ = false;
  at::Tensor loss_;
  const std::shared_ptr<const MicroBatchLoader::Listener> listener_;
};

}  // namespace dlrt
