#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "dlrt/mixed_precision.h"
#include "dlrt/world.h"

namespace dlrt {

/// Options of `DistributedDataParallel` and `GradientSync`.
struct DataParallelOptions {
  /// The ranks to average gradients over. If it is null, the module runs alone.
  c10::intrusive_ptr<c10d::ProcessGroup> group = World::group();
  /// Whether to copy rank 0's buffers to every rank before a forward pass.
  bool broadcast_buffers = true;
  /// Set this if a forward pass may leave some parameters without a gradient.
  bool find_unused_parameters = false;
  /// Gradients are all-reduced in buckets of about this many bytes.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Averages gradients over the ranks during the backward pass, in an order that a restart does not
/// change. It is `DistributedDataParallel` without the module. For one thread at a time.
class GradientSync {
 public:
  /// `parameters` are the model's parameters by name, and `buffers` returns its current buffers.
  /// Every rank's are overwritten with those of rank 0.
  GradientSync(const NamedTensors& parameters, std::function<std::vector<at::Tensor>()> buffers,
               const DataParallelOptions& options = {});

  /// Call it before each forward pass.
  void before_forward();
  /// Call it after each forward pass, with that pass's `outputs`. They are used only with
  /// `find_unused_parameters`.
  void after_forward(const std::vector<at::Tensor>& outputs);

  /// Turns off the averaging of gradients for forward passes that run while it lives, so that their
  /// gradients accumulate on each rank.
  class NoSync {
   public:
    explicit NoSync(GradientSync& owner);
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() { flag_ = before_; }

   private:
    bool& flag_;
    bool before_;
  };
  /// Like Python's `no_sync()`. Hold the result through the forward and backward pass.
  [[nodiscard]] NoSync no_sync() { return NoSync(*this); }

  /// The value for `MixedPrecisionOptions::parallelism`. With it, `no_sync` is not needed.
  Parallelism parallelism() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// torch's wrapper of that name, for a module holder such as `torch::nn::Sequential` whose
/// `forward` returns a tensor. For other results, use `GradientSync` around the call.
template <class Module>
class DistributedDataParallel : public GradientSync {
 public:
  /// Wraps the module `wrapped`, and gives every rank the parameters and buffers of rank 0.
  explicit DistributedDataParallel(Module wrapped, const DataParallelOptions& options = {})
      : GradientSync(
            wrapped->named_parameters().pairs(), [wrapped] { return wrapped->buffers(); }, options),
        module(std::move(wrapped)) {}

  /// Calls the module's `forward` with `inputs`, and prepares to average the gradients.
  template <class... Inputs>
  at::Tensor forward(Inputs&&... inputs) {
    before_forward();
    at::Tensor output = module->forward(std::forward<Inputs>(inputs)...);
    after_forward({output});
    return output;
  }

  Module module;  ///< The wrapped module.
};

/// How the file behind `dlrt::nccl` reaches `init`. Not for programs.
namespace detail {

struct BackendRequest {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  std::optional<std::chrono::milliseconds> timeout;
};
using BackendFactory = c10::intrusive_ptr<c10d::Backend> (*)(const BackendRequest&);

void set_nccl_factory(BackendFactory factory);

}  // namespace detail

}  // namespace dlrt
