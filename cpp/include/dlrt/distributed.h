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

struct DataParallelOptions {
  /// With none, the module runs alone.
  c10::intrusive_ptr<c10d::ProcessGroup> group = World::group();
  bool broadcast_buffers = true;  ///< From rank 0, before a forward pass.
  bool find_unused_parameters = false;
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Averages gradients over the ranks during the backward pass, in an order that a restart does not
/// change. It is `DistributedDataParallel` without the module. For one thread at a time.
class GradientSync {
 public:
  /// Gives every rank the parameters and buffers of rank 0.
  GradientSync(const NamedTensors& parameters, std::function<std::vector<at::Tensor>()> buffers,
               const DataParallelOptions& options = {});

  void before_forward();
  /// `outputs` matter only with `find_unused_parameters`.
  void after_forward(const std::vector<at::Tensor>& outputs);

  /// While it lives, forward passes are such that their backward passes send nothing.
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
  [[nodiscard]] NoSync no_sync() { return NoSync(*this); }

  /// For `MixedPrecisionOptions`, which then has no need of `no_sync`.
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
  explicit DistributedDataParallel(Module wrapped, const DataParallelOptions& options = {})
      : GradientSync(
            wrapped->named_parameters().pairs(), [wrapped] { return wrapped->buffers(); }, options),
        module(std::move(wrapped)) {}

  template <class... Inputs>
  at::Tensor forward(Inputs&&... inputs) {
    before_forward();
    at::Tensor output = module->forward(std::forward<Inputs>(inputs)...);
    after_forward({output});
    return output;
  }

  Module module;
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
