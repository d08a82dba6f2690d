#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dlrt/grad_scaler.h"
#include "dlrt/micro_batch.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace dlrt {

/// Runs the operators of its scope, on this thread, under autocast. `kFloat` turns autocast off.
class Autocast {
 public:
  /// Operators on devices of type `device` compute in `dtype`: `kBFloat16`, `kHalf` or `kFloat`.
  Autocast(c10::DeviceType device, c10::ScalarType dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType previous_dtype_;
};

/// The collectives that only move bytes. Each starts one, and returns a function that waits for it.
struct Collectives {
  using Wait = std::function<void()>;

  int64_t rank = 0;  ///< This process's, in their group.
  /// The sizes count elements, for each rank in turn.
  std::function<Wait(at::Tensor into, at::Tensor from, std::vector<int64_t> into_sizes,
                     std::vector<int64_t> from_sizes)>
      all_to_all;
  std::function<Wait(at::Tensor into, at::Tensor from)> all_gather;  ///< In the ranks' order.
  std::function<Wait(at::Tensor tensor)> broadcast;                  ///< From rank 0.
};

/// How a model is spread over ranks. `DistributedDataParallel::parallelism` gives one.
struct Parallelism {
  int64_t size = 1;                            ///< The number of ranks.
  std::function<void(const at::Tensor&)> sum;  ///< Sums a tensor over the ranks, in place.

  /// For a replicated model: `syncs` sets whether the next forward and backward pass average the
  /// gradients. `window_is_empty` is true if no gradients have been accumulated yet.
  std::function<void(bool syncs, bool window_is_empty)> set_sync;
  std::function<bool()> synced;  ///< Whether the last pass averaged the gradients.

  /// For a sharded model: of each parameter's gradient, this rank's shard if there is a gradient,
  /// and how many ranks hold the same.
  using Shards = std::vector<std::pair<std::optional<at::Tensor>, int64_t>>;
  std::function<Shards(const std::vector<at::Tensor>& parameters)> shards;
  /// This rank's part of a parameter, as its offset and its shape. Nothing if it is not sharded.
  using Box = std::pair<std::vector<int64_t>, std::vector<int64_t>>;
  std::function<std::optional<Box>(const at::Tensor& parameter)> box;
  /// Where it computes, if its shards are offloaded to the CPU.
  std::optional<c10::Device> device;
  Collectives collectives;  ///< For `MixedPrecisionOptions::loader`.
};

/// A way to see the results of a model's layers. Python's has hooks for that, and LibTorch's none.
struct LayerWatch {
  /// `Uncompiled` also turns `torch.compile` off, so that compiled layers can be seen.
  enum class Depth { Off, On, Uncompiled };

  std::function<void(Depth)> set;  ///< Starts or stops watching the layers.
  /// The first layer whose result was not finite since the last call, or an empty text.
  std::function<std::string()> take_first;
};

/// Options of `MixedPrecision`.
struct MixedPrecisionOptions {
  /// `kFloat`, `kBFloat16` or `kHalf`. By default, fp32 on a CPU; elsewhere bf16 if `native_bf16`,
  /// and else fp16.
  std::optional<c10::ScalarType> dtype;
  bool native_bf16 = true;          ///< Whether the device supports bf16 in hardware.
  int64_t accumulate = 1;           ///< Micro-batches in each update (the accumulation window).
  std::optional<double> clip_norm;  ///< If set, gradients are clipped to this total norm.
  /// Called after each update that was not skipped. On an accelerator in bf16 or fp32 it is called
  /// after a skipped one too, since the host does not wait to find out.
  std::function<void()> scheduler;
  /// The model's parameters by name, for messages and for saved gradients.
  std::function<NamedTensors()> named_parameters;
  /// Running statistics to mend when a forward pass makes them NaN or infinite.
  std::function<std::vector<at::Tensor>()> statistics;
  Parallelism parallelism;  ///< How the model is spread over ranks. By default it is not.
  bool track_norm = false;  ///< Computes `grad_norm` even without `clip_norm`.
  LayerWatch layers;        ///< If set, an overflow's message names the layer that caused it.

  /// In place of `accumulate`: a loader with a `micro_batch_size`. Each of its global batches is
  /// one update, whose bits do not depend on the number of ranks. The loader then seeds torch's
  /// generators for each micro-batch, and `backward` must be called once for each.
  std::shared_ptr<MicroBatchLoader> loader;
  /// With `loader`: the model's buffers that a forward pass may change, other than `statistics`.
  std::function<std::vector<at::Tensor>()> buffers;
  /// With `loader`: seeds any other generators that the model draws from.
  std::function<void(uint64_t seed)> seed;
};

/// The part of a training step from the loss to the update: scales, accumulates, unscales, clips
/// and steps. Several optimizers step together or not at all. For one thread at a time.
///
/// An update whose gradients are not finite is skipped. On an accelerator in bf16 or fp32, only
/// fused optimizers can do that. With any other, a later `backward` throws, as does `state_dict`.
class MixedPrecision final : public Stateful {
 public:
  /// Updates with all of `optimizers`. Throws `std::invalid_argument` if an option is out of range.
  explicit MixedPrecision(std::vector<OptimizerRef> optimizers, MixedPrecisionOptions options = {});
  /// Takes `named_parameters`, `statistics`, `buffers` and `native_bf16` from the model, which must
  /// be on its device. The optimizer must outlive this.
  MixedPrecision(const std::shared_ptr<torch::nn::Module>& model,
                 torch::optim::Optimizer& optimizer, MixedPrecisionOptions options = {});
  ~MixedPrecision() override;

  c10::ScalarType dtype() const;  ///< What the forward pass computes in.
  c10::Device device() const;     ///< Where the model computes.
  GradScaler& scaler();           ///< The loss scaler, which is enabled only in fp16.

  /// Turns autocast on. Hold the result through the forward pass and the loss.
  [[nodiscard]] Autocast autocast();
  /// What `autocast` does besides turning it on, for a caller that turns it on by other means.
  void before_forward();

  /// Runs the backward pass of one micro-batch, whose mean loss is `loss`. Returns true if that
  /// ended an accumulation window, even if the update was skipped. The update uses the mean of the
  /// losses over all ranks, each weighted by its `weight`, such as its number of tokens. Within a
  /// window, either every rank gives weights or none does.
  bool backward(const at::Tensor& loss, const std::optional<at::Tensor>& weight = std::nullopt);
  /// Ends the accumulation window early, and updates. Returns false if it was empty.
  bool flush();

  /// The last window's gradient norm before clipping; undefined without `clip_norm` or
  /// `track_norm`.
  const at::Tensor& grad_norm() const;
  /// With a `loader`: the last global batch's mean loss, which is alike on all ranks.
  const at::Tensor& loss() const;
  /// The updates of the whole run that were skipped. May wait for the device.
  int64_t skipped_steps() const;

  /// Throws if an update has spoiled the weights, until a state is loaded.
  Value state_dict() const override;
  Value outline() const override;
  std::optional<Value> reshard(const Value& saved, const SavedRanks& ranks) const override;
  void load_state_dict(const Value& state) override;
  std::optional<Value> script_state() const override { return std::nullopt; }
  std::vector<std::string> mismatches(const Value& saved) const override;
  std::vector<std::string> per_rank_keys() const override { return {"window", "statistics"}; }
  bool is_elastic() const override;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dlrt
