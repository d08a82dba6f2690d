#include "dlrt/grad_scaler.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones_like.h>

#include <cmath>

#include "amp/gradients.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

std::vector<at::Tensor> gradients_to_check(const OptimizerRef& optimizer) {
  std::vector<at::Tensor> gradients = dense_gradients(optimizer.parameters());
  if (gradients.empty()) {
    fail("none of the optimizer's parameters has a gradient. Does the loss depend on them?");
  }
  return gradients;
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options) : options_(options) {
  if (!options.enabled) return;
  require(options.init_scale > 0 && std::isfinite(options.init_scale),
          "init_scale must be finite and above 0, not {}", options.init_scale);
  set_schedule(options.growth_factor, options.backoff_factor, options.growth_interval);
}

const at::Tensor& GradScaler::current_scale(const char* caller) const {
  if (!scale_.defined())
    fail("{}() was called before scale(). Call scale(loss).backward() first.", caller);
  return scale_;
}

at::Tensor GradScaler::scale(const at::Tensor& loss) {
  if (!options_.enabled) return loss;
  if (!scale_.defined()) {
    const at::TensorOptions there(loss.device());
    scale_ = at::full({}, options_.init_scale, there.dtype(c10::kFloat));
    growth_tracker_ = at::full({}, init_growth_tracker_, there.dtype(c10::kInt));
  }
  return loss.mul(scale_.to(loss.device(), /*non_blocking=*/!loss.is_cpu()));
}

at::Tensor GradScaler::unscale_(const OptimizerRef& optimizer) {
  if (!options_.enabled) return {};
  const at::NoGradGuard no_grad;
  const at::Tensor& scale = current_scale("unscale_");
  if (const auto known = progress_.find(optimizer.id); known != progress_.end()) {
    fail("unscale_() was called after {}() on this optimizer. Call update() between iterations.",
         known->second.stepped ? "step" : "unscale_");
  }
  const std::vector<at::Tensor> gradients = gradients_to_check(optimizer);
  for (const at::Tensor& gradient : gradients) {
    require(c10::toRealValueType(gradient.scalar_type()) != c10::kHalf,
            "fp16 gradients cannot be unscaled. Keep the parameters in fp32, and let autocast "
            "lower the precision.");
  }
  const at::Tensor inverse = scale.to(c10::kDouble).reciprocal().to(c10::kFloat);
  return progress_[optimizer.id].found_inf = unscale_and_check(gradients, inverse);
}

void GradScaler::step(const OptimizerRef& optimizer) {
  if (!options_.enabled) {
    optimizer.step();
    return;
  }
  at::Tensor grad_scale;
  if (const auto known = progress_.find(optimizer.id); known != progress_.end()) {
    if (known->second.stepped) {
      fail("step() was called twice on this optimizer. Call update() between iterations.");
    }
  } else if (optimizer.fused_step) {
    const at::NoGradGuard no_grad;
    grad_scale = current_scale("step");
    const std::vector<at::Tensor> gradients = gradients_to_check(optimizer);
    progress_[optimizer.id].found_inf = unscale_and_check(gradients, at::ones_like(grad_scale));
  } else {
    unscale_(optimizer);
  }

  Progress& progress = progress_[optimizer.id];
  if (optimizer.fused_step) {
    optimizer.fused_step(grad_scale, progress.found_inf);
  } else if (!progress.found_inf.is_nonzero()) {
    optimizer.step();
  }
  progress.stepped = true;
}

void GradScaler::update(const std::optional<at::Tensor>& new_scale) {
  if (!options_.enabled) return;
  const at::NoGradGuard no_grad;
  current_scale("update");
  if (new_scale) {
    require(new_scale->numel() == 1, "new_scale must have one element, not {}", new_scale->numel());
    scale_.copy_(new_scale->reshape({}));
  } else {
    at::Tensor found_inf;
    for (const auto& [id, progress] : progress_) {
      found_inf = found_inf.defined() ? found_inf.add(progress.found_inf) : progress.found_inf;
    }
    if (!found_inf.defined())
      fail("update() was called without step() or unscale_(). Call step(optimizer) first.");
    at::_amp_update_scale_(scale_, growth_tracker_, found_inf, options_.growth_factor,
                           options_.backoff_factor, options_.growth_interval);
  }
  progress_.clear();
}

double GradScaler::get_scale() const {
  if (!options_.enabled) return 1.0;
  return scale_.defined() ? scale_.item<double>() : options_.init_scale;
}

void GradScaler::set_schedule(double growth_factor, double backoff_factor,
                              int64_t growth_interval) {
  require(growth_factor > 1, "growth_factor must be above 1, not {}", growth_factor);
  require(backoff_factor > 0 && backoff_factor < 1,
          "backoff_factor must be between 0 and 1, not {}", backoff_factor);
  require(growth_interval > 0, "growth_interval must be at least 1, not {}", growth_interval);
  options_.growth_factor = growth_factor;
  options_.backoff_factor = backoff_factor;
  options_.growth_interval = growth_interval;
}

Value GradScaler::state_dict() const {
  if (!options_.enabled) return Value::Dict{};
  const int64_t tracker = scale_.defined() ? growth_tracker_.item<int64_t>() : init_growth_tracker_;
  return Value::Dict{{"scale", get_scale()},
                     {"growth_factor", options_.growth_factor},
                     {"backoff_factor", options_.backoff_factor},
                     {"growth_interval", options_.growth_interval},
                     {"_growth_tracker", tracker}};
}

std::vector<std::string> GradScaler::mismatches(const Value& saved) const {
  if (!options_.enabled || saved.find("scale") != nullptr) return {};
  return {"The state was saved by a disabled GradScaler, but this one is enabled."};
}

void GradScaler::load_state_dict(const Value& state) {
  if (!options_.enabled) return;
  if (const auto problems = mismatches(state); !problems.empty()) fail("{}", problems.front());
  options_ = {.init_scale = number_in(state.at("scale")),
              .growth_factor = number_in(state.at("growth_factor")),
              .backoff_factor = number_in(state.at("backoff_factor")),
              .growth_interval = state.at("growth_interval").as<int64_t>()};
  init_growth_tracker_ = state.at("_growth_tracker").as<int64_t>();
  if (scale_.defined()) {
    scale_.fill_(options_.init_scale);
    growth_tracker_.fill_(init_growth_tracker_);
  }
  progress_.clear();
}

}  // namespace dlrt
