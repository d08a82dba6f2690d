#include "amp/gradients.h"
#include "dlrt/optim.h"
#include "frontend/counted_state.h"
#include "support/report.h"

namespace dlrt {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The group's parameters that have a gradient, in the sets that one kernel can take.
std::vector<Tensors> kernel_sets(const torch::optim::OptimizerParamGroup& group) {
  Tensors active;
  active.reserve(group.params().size());
  for (const at::Tensor& parameter : group.params()) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    require(!gradient.is_sparse(),
            "a fused optimizer does not support sparse gradients. Give that parameter to "
            "torch::optim::SGD or Adagrad.");
    // The kernels walk all of a parameter's tensors in memory order.
    if (gradient.strides() != parameter.strides()) {
      parameter.mutable_grad() = at::empty_like(parameter).copy_(gradient);
    }
    active.push_back(parameter);
  }
  return by_device_and_type(active);
}

Tensors gradients_of(const Tensors& parameters) {
  Tensors gradients;
  gradients.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  return gradients;
}

std::optional<at::Tensor> if_given(const at::Tensor& flag, const Tensors& parameters) {
  if (!flag.defined()) return std::nullopt;
  return beside(flag, parameters.front());
}

/// Also takes over the plain state that `torch::load` leaves.
CountedState& counted(std::unique_ptr<torch::optim::OptimizerParamState>& slot,
                      const at::Tensor& parameter, bool amsgrad) {
  using Plain = torch::optim::AdamWParamState;
  auto* state = dynamic_cast<CountedState*>(slot.get());
  if (state == nullptr) {
    auto made = std::make_unique<CountedState>(slot ? static_cast<const Plain&>(*slot) : Plain(),
                                               parameter.device());
    state = made.get();
    slot = std::move(made);
  }
  if (!state->exp_avg().defined()) {
    state->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
  }
  if (amsgrad && !state->max_exp_avg_sq().defined())
    state->max_exp_avg_sq(at::zeros_like(parameter));
  return *state;
}

void count_update(const Tensors& counts, const std::optional<at::Tensor>& found_inf) {
  if (counts.front().is_cpu()) {
    // An operator for each count would take longer than a small model's whole update.
    if (found_inf && found_inf->is_nonzero()) return;
    for (const at::Tensor& count : counts) *count.mutable_data_ptr<float>() += 1;
    return;
  }
  at::_foreach_add_(counts, 1);
  if (found_inf) at::_foreach_sub_(counts, Tensors(counts.size(), *found_inf));
}

at::Tensor step_after(const torch::optim::Optimizer::LossClosure& closure,
                      FusedOptimizer& optimizer) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  optimizer.fused_step({}, {});
  return loss;
}

}  // namespace

at::Tensor FusedSGD::step(LossClosure closure) {
  return step_after(closure, *this);
}

void FusedSGD::fused_step(const at::Tensor& grad_scale, const at::Tensor& found_inf) {
  using State = torch::optim::SGDParamState;
  fences.wait();
  const at::NoGradGuard no_grad;
  for (const auto& group : param_groups_) {
    const auto& options = static_cast<const torch::optim::SGDOptions&>(group.options());
    const auto update = [&](const Tensors& parameters, const Tensors& momenta, bool is_first) {
      if (parameters.empty()) return;
      at::_fused_sgd_(parameters, gradients_of(parameters), momenta, options.weight_decay(),
                      options.momentum(), options.lr(), options.dampening(), options.nesterov(),
                      /*maximize=*/false, is_first, if_given(grad_scale, parameters),
                      if_given(found_inf, parameters));
    };
    for (const Tensors& parameters : kernel_sets(group)) {
      if (options.momentum() == 0) {
        update(parameters, {}, false);
        continue;
      }
      Tensors moving;
      Tensors momenta;
      Tensors starting;
      for (const at::Tensor& parameter : parameters) {
        const auto known = state_.find(parameter.unsafeGetTensorImpl());
        (known == state_.end() ? starting : moving).push_back(parameter);
        if (known != state_.end())
          momenta.push_back(static_cast<State&>(*known->second).momentum_buffer());
      }
      update(moving, momenta, false);

      // A first update sets the momentum, so one that is skipped must leave none.
      if (starting.empty() || (found_inf.defined() && found_inf.is_nonzero())) continue;
      momenta.clear();
      for (const at::Tensor& parameter : starting) momenta.push_back(at::empty_like(parameter));
      update(starting, momenta, true);
      for (size_t i = 0; i < starting.size(); ++i) {
        auto state = std::make_unique<State>();
        state->momentum_buffer(momenta[i]);
        state_[starting[i].unsafeGetTensorImpl()] = std::move(state);
      }
    }
  }
}

at::Tensor FusedAdamW::step(LossClosure closure) {
  return step_after(closure, *this);
}

void FusedAdamW::fused_step(const at::Tensor& grad_scale, const at::Tensor& found_inf) {
  fences.wait();
  const at::NoGradGuard no_grad;
  for (const auto& group : param_groups_) {
    const auto& options = static_cast<const torch::optim::AdamWOptions&>(group.options());
    const auto [beta1, beta2] = options.betas();
    for (const Tensors& parameters : kernel_sets(group)) {
      Tensors means;
      Tensors squares;
      Tensors maxima;
      Tensors counts;
      for (const at::Tensor& parameter : parameters) {
        const CountedState& state =
            counted(state_[parameter.unsafeGetTensorImpl()], parameter, options.amsgrad());
        means.push_back(state.exp_avg());
        squares.push_back(state.exp_avg_sq());
        if (options.amsgrad()) maxima.push_back(state.max_exp_avg_sq());
        counts.push_back(state.count);
      }
      const std::optional<at::Tensor> skip = if_given(found_inf, parameters);
      count_update(counts, skip);
      at::_fused_adamw_(parameters, gradients_of(parameters), means, squares, maxima, counts,
                        options.lr(), beta1, beta2, options.weight_decay(), options.eps(),
                        options.amsgrad(), /*maximize=*/false, if_given(grad_scale, parameters),
                        skip);
    }
  }
}

}  // namespace dlrt
