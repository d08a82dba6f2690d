#include "amp/window.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>

#include "amp/gradients.h"
#include "support/report.h"

namespace dlrt {
namespace {

std::unordered_map<std::string, at::Tensor> index_by_name(const NamedTensors& parameters) {
  return {parameters.begin(), parameters.end()};
}

/// A sparse gradient is stored as its indices, its values and whether it is coalesced.
Value stored(const at::Tensor& gradient) {
  if (!gradient.is_sparse()) return gradient;
  return Value::List{gradient._indices(), gradient._values(), gradient.is_coalesced()};
}

at::Tensor gradient_for(const at::Tensor& parameter, const Value& saved) {
  if (const auto* dense = saved.get_if<at::Tensor>()) {
    // A device may have no room for a second copy.
    const bool adopt = !dense->is_cpu() && dense->device() == parameter.device() &&
                       dense->dtype() == parameter.dtype() &&
                       dense->strides() == parameter.strides();
    return adopt ? *dense : at::empty_like(parameter).copy_(*dense);
  }
  const auto& parts = saved.as<Value::List>();
  const auto part = [&](size_t i) {
    return parts.at(i).as<at::Tensor>().to(parameter.device()).clone();
  };
  return at::_sparse_coo_tensor_unsafe(part(0), part(1), parameter.sizes(),
                                       parameter.options().layout(c10::kSparse),
                                       parts.at(2).as<bool>());
}

}  // namespace

void Window::hand_back(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    auto held = held_.extract(parameter.unsafeGetTensorImpl());
    parameter.mutable_grad() = held ? std::move(held.mapped()) : at::Tensor();
  }
  held_.clear();
}

void Window::add(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                 const std::optional<at::Tensor>& weight, GradScaler& scaler) {
  require(loss.numel() == 1, "the loss must be one number, and has {}. Take its mean.",
          loss.numel());
  require(loss.requires_grad(), "the loss has no gradient. Was it computed under no_grad()?");
  at::Tensor share = loss;
  at::Tensor total = total_weight_.defined() ? total_weight_.add(1) : at::Tensor();
  if (weight) {
    require(weight->numel() == 1, "weight must be one number, and has {}", weight->numel());
    const auto wide = loss.scalar_type() == c10::kDouble ? c10::kDouble : c10::kFloat;
    const at::Tensor own = weight->detach().reshape({}).to(wide);
    if (own.is_cpu()) {
      const auto number = own.item<double>();
      require(number >= 0 && std::isfinite(number), "weight must be 0 or more, not {}", number);
    }
    share = loss.mul(own);
    total = total_weight_.defined() ? total_weight_.add(own) : own.add(count_);
  }
  if (length_ > 1) share = share.div(length_);

  const auto hold = [&] {
    for (const at::Tensor& parameter : parameters) {
      if (!parameter.grad().defined()) continue;
      held_[parameter.unsafeGetTensorImpl()] = std::exchange(parameter.mutable_grad(), {});
    }
  };
  hand_back(parameters);
  try {
    scaler.scale(share).backward();
  } catch (...) {
    if (count_ > 0) hold();  // A loop that survives the error keeps the earlier micro-batches.
    throw;
  }
  hold();
  ++count_;
  total_weight_ = std::move(total);
}

void Window::end(const std::vector<at::Tensor>& parameters) {
  const at::NoGradGuard no_grad;
  hand_back(parameters);
  const auto length = static_cast<double>(length_);
  if (total_weight_.defined()) {
    multiply(dense_gradients(parameters),
             at::where(total_weight_.gt(0), total_weight_.reciprocal().mul(length), 0.0));
  } else if (count_ != length_) {
    for (const at::Tensor& gradient : dense_gradients(parameters)) {
      gradient.mul_(length / static_cast<double>(count_));
    }
  }
  count_ = 0;
  total_weight_.reset();
}

Value Window::state_dict(const NamedTensors& parameters, double scale) const {
  Value::Dict gradients;
  for (const auto& [name, parameter] : parameters) {
    const auto held = held_.find(parameter.unsafeGetTensorImpl());
    if (held != held_.end()) gradients.emplace_back(name, stored(held->second));
  }
  return Value::Dict{{"count", count_},
                     {"total_weight", total_weight_.defined() ? Value(total_weight_) : Value()},
                     {"factor", scale / static_cast<double>(length_)},
                     {"gradients", std::move(gradients)}};
}

std::vector<std::string> Window::mismatches(const Value& saved, const NamedTensors& parameters) {
  const auto known = index_by_name(parameters);
  std::vector<std::string> problems;
  for (const auto& [name, gradient] : saved.at("gradients").as<Value::Dict>()) {
    const auto parameter = known.find(name.as<std::string>());
    const auto* tensor = gradient.get_if<at::Tensor>();
    if (parameter == known.end() || (tensor && tensor->sizes() != parameter->second.sizes())) {
      problems.push_back(
          fmt::format("The saved gradient of {} fits no parameter.", name.describe()));
    }
  }
  return problems;
}

void Window::load_state_dict(const Value& state, const NamedTensors& parameters, double scale) {
  const at::NoGradGuard no_grad;
  const auto known = index_by_name(parameters);
  // Not 1 if the run now has another precision or window length.
  const double change = scale / static_cast<double>(length_) / state.at("factor").as<double>();
  held_.clear();
  for (const auto& [name, value] : state.at("gradients").as<Value::Dict>()) {
    const at::Tensor& parameter = known.at(name.as<std::string>());
    const at::Tensor gradient = gradient_for(parameter, value);
    if (change != 1) gradient.mul_(change);
    held_[parameter.unsafeGetTensorImpl()] = gradient;
  }
  count_ = state.at("count").as<int64_t>();
  const Value& total = state.at("total_weight");
  total_weight_ = total.is_none() ? at::Tensor() : total.as<at::Tensor>().cpu();
}

}  // namespace dlrt
