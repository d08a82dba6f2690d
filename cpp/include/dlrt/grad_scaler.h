#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "dlrt/stateful.h"

namespace dlrt {

/// What mixed precision needs of an optimizer.
struct OptimizerRef {
  const void* id = nullptr;                             ///< Tells one optimizer from another.
  std::function<std::vector<at::Tensor>()> parameters;  ///< Returns the parameters of all groups.
  std::function<void()> step;                           ///< Updates the parameters.
  /// Set for a fused optimizer: a step that divides the gradients by `grad_scale`, if that is
  /// defined, and that the device itself skips if `found_inf` is not 0.
  std::function<void(const at::Tensor& grad_scale, const at::Tensor& found_inf)> fused_step;
};

/// An optimizer that unscales and skips updates inside its kernel, like those in dlrt/optim.h.
class FusedOptimizer {
 public:
  virtual ~FusedOptimizer() = default;

  /// As `OptimizerRef::fused_step`. `found_inf` may be undefined too.
  virtual void fused_step(const at::Tensor& grad_scale, const at::Tensor& found_inf) = 0;

  /// Lets a step wait for the checkpoint managers that may still be copying the optimizer's state.
  class Fences {
   public:
    /// Registers a manager's `fence`, a function that returns once its copy is done.
    void add(const decltype(Registration::fence)& fence) {
      std::erase_if(all_, [](const auto& each) { return each.expired(); });
      all_.push_back(fence);
    }
    /// Waits for every registered manager that still exists.
    void wait() const {
      for (const auto& each : all_) {
        if (const auto fence = each.lock()) (*fence)();
      }
    }

   private:
    std::vector<decltype(Registration::fence)> all_;
  } fences;
};

/// Refers to a `torch::optim::Optimizer`, which must outlive the result.
template <class Optimizer>
OptimizerRef optimizer_ref(Optimizer& optimizer) {
  const auto parameters = [&optimizer] {
    std::vector<at::Tensor> all;
    for (const auto& group : optimizer.param_groups()) {
      all.insert(all.end(), group.params().begin(), group.params().end());
    }
    return all;
  };
  OptimizerRef ref{
      .id = &optimizer, .parameters = parameters, .step = [&optimizer] { optimizer.step(); }};
  if constexpr (std::is_polymorphic_v<Optimizer>) {
    if (auto* fused = dynamic_cast<FusedOptimizer*>(&optimizer)) {
      ref.fused_step = std::bind_front(&FusedOptimizer::fused_step, fused);
    }
  }
  return ref;
}

/// Options of `GradScaler`, named as in `torch.amp.GradScaler`.
struct GradScalerOptions {
  double init_scale = 65536.0;     ///< The initial scale.
  double growth_factor = 2.0;      ///< Multiplies the scale when it grows. Above 1.
  double backoff_factor = 0.5;     ///< Multiplies the scale after an overflow. Between 0 and 1.
  int64_t growth_interval = 2000;  ///< Iterations without an overflow before the scale grows.
  bool enabled = true;             ///< If false, nothing is scaled and `step` just steps.
};

/// Dynamic loss scaling, with the numbers and the state of `torch.amp.GradScaler`.
/// For one thread at a time.
class GradScaler final : public Stateful {
 public:
  /// Throws `std::invalid_argument` if an option is out of range.
  explicit GradScaler(const GradScalerOptions& options = {});

  /// Returns `loss` times the current scale. Call `backward` on the result.
  at::Tensor scale(const at::Tensor& loss);

  /// Divides the optimizer's gradients by the scale, at most once between updates. Returns a
  /// tensor that is not 0 if any of them overflowed; an undefined one if scaling is disabled.
  at::Tensor unscale_(const OptimizerRef& optimizer);

  /// Unscales the gradients of `optimizer` if needed, and steps it unless one overflowed.
  void step(const OptimizerRef& optimizer);

  /// Ends an iteration: shrinks the scale after an overflow, and grows it after enough iterations
  /// without one. If `new_scale`, a one-element tensor, is given, it becomes the scale instead.
  void update(const std::optional<at::Tensor>& new_scale = std::nullopt);

  /// The current scale, or 1 if scaling is disabled. Waits for the device.
  double get_scale() const;
  /// The options, including any change by `set_schedule`.
  const GradScalerOptions& options() const { return options_; }
  /// Changes the options of the same names. The scale stays as it is.
  void set_schedule(double growth_factor, double backoff_factor, int64_t growth_interval);

  Value state_dict() const override;
  void load_state_dict(const Value& state) override;
  std::optional<Value> script_state() const override { return std::nullopt; }
  std::vector<std::string> mismatches(const Value& saved) const override;

 private:
  struct Progress {
    at::Tensor found_inf;
    bool stepped = false;
  };

  const at::Tensor& current_scale(const char* caller) const;

  GradScalerOptions options_;
  int64_t init_growth_tracker_ = 0;
  at::Tensor scale_;  ///< Made on the first loss's device.
  at::Tensor growth_tracker_;
  std::map<const void*, Progress> progress_;  ///< Of each optimizer, since the last update.
};

}  // namespace dlrt
