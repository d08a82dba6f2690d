#include "dlrt/mixed_precision.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/grad_mode.h>

#include <cmath>
#include <unordered_set>

#include "amp/global_window.h"
#include "amp/gradients.h"
#include "amp/overflow_locator.h"
#include "amp/skip_counter.h"
#include "amp/statistics_guard.h"
#include "amp/window.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// From this many in a row, the host follows each update, to catch the last one as it happens.
constexpr int64_t suspect_skips = 8;

}  // namespace

class MixedPrecision::Impl {
 public:
  Impl(std::vector<OptimizerRef> all, MixedPrecisionOptions given)
      : optimizers(std::move(all)),
        options(std::move(given)),
        window(options.accumulate, options.parallelism),
        overflow_locator(options.layers) {
    require(options.accumulate >= 1, "accumulate must be at least 1, not {}", options.accumulate);
    require(options.clip_norm.value_or(1) > 0, "clip_norm must be above 0, not {}",
            options.clip_norm.value_or(1));
    const std::vector<at::Tensor> own = parameters();
    require(!own.empty(), "MixedPrecision needs an optimizer with parameters");
    device = own.front().device();
    compute_device = options.parallelism.device.value_or(device);
    const c10::ScalarType lower = options.native_bf16 ? c10::kBFloat16 : c10::kHalf;
    dtype = options.dtype.value_or(compute_device.is_cpu() ? c10::kFloat : lower);
    require(dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf,
            "dtype must be float32, bfloat16 or float16, not {}", c10::toString(dtype));
    scaler = GradScaler({.enabled = dtype == c10::kHalf});
    if (options.loader) global.emplace(options, own, compute_device);
  }

  /// Each once, even if two optimizers share it.
  std::vector<at::Tensor> parameters() const {
    if (optimizers.size() == 1) return optimizers.front().parameters();
    std::vector<at::Tensor> all;
    std::unordered_set<const c10::TensorImpl*> seen;
    for (const OptimizerRef& optimizer : optimizers) {
      for (at::Tensor& parameter : optimizer.parameters()) {
        if (seen.insert(parameter.unsafeGetTensorImpl()).second)
          all.push_back(std::move(parameter));
      }
    }
    return all;
  }

  /// By the model's names where it has them, and else by position.
  NamedTensors named_parameters() const {
    return named_among(options.named_parameters ? options.named_parameters() : NamedTensors(),
                       parameters());
  }

  void mend_statistics() {
    if (options.statistics) statistics.mend(options.statistics());
  }

  void update(const LocalGradients& local) {
    const at::Tensor found_inf = unscale_and_find_nonfinite(local);
    switch (decider(found_inf)) {
      case Decider::Host:
        update_unless(found_inf.is_nonzero(), local);
        return;
      case Decider::Device:
        skips.add(found_inf);
        scaler.update();
        measure_and_clip(local);
        for (const OptimizerRef& optimizer : optimizers) optimizer.fused_step({}, found_inf);
        if (options.scheduler) options.scheduler();
        warn_of_skips(skips.recent());
        return;
      case Decider::Nobody:
        is_spoiled = is_spoiled.defined() ? is_spoiled.maximum(found_inf) : found_inf;
        spoiled_updates.add(is_spoiled);
        if (spoiled_updates.recent() > 0) require_unspoiled();
        measure_and_clip(local);
        step();
        return;
    }
  }

  /// May wait for the device.
  void require_unspoiled() const {
    const int64_t count = spoiled_updates.exact();
    if (count == 0) return;
    fail(
        "a gradient was NaN or infinite {} update(s) before the latest one and has corrupted the "
        "weights, so this state cannot be trained on or saved. Resume from the last checkpoint. On "
        "{}, only a fused optimizer can skip such an update: create the optimizer with fused=True, "
        "or check the data and the learning rate.",
        count - 1, device.str());
  }

  /// Once a run. In fp16, skips are how the scale is found.
  void warn_of_skips(int64_t count) {
    if (count == 0 || dtype == c10::kHalf || std::exchange(has_warned, true)) return;
    warn(
        "an optimizer update was skipped because a gradient was NaN or infinite. Check the data "
        "and the learning rate. skipped_steps counts these updates, and {} in a row raise an "
        "error.",
        max_skips);
  }

  const std::vector<OptimizerRef> optimizers;
  const MixedPrecisionOptions options;
  c10::Device device = c10::kCPU;  ///< Of the parameters and their gradients.
  c10::Device compute_device = c10::kCPU;
  c10::ScalarType dtype = c10::kFloat;
  GradScaler scaler;
  Window window;
  std::optional<GlobalWindow> global;  ///< With a loader. The other window then stays empty.
  StatisticsGuard statistics;
  SkipCounter skips;
  at::Tensor is_spoiled;        ///< 1 once a gradient that was not finite has been applied.
  SkipCounter spoiled_updates;  ///< That one and all since.
  OverflowLocator overflow_locator;
  bool has_stepped = false;
  bool has_warned = false;
  at::Tensor grad_norm;

 private:
  /// Who skips an update whose gradients are not finite. The host has to wait for the device to do
  /// so. If nobody does, the host hears of it later, and ends the run.
  enum class Decider { Host, Device, Nobody };

  /// Only fp16, where skips are routine, is worth a wait in every update. This depends on the
  /// settings alone, so that a resumed run skips what an unbroken one does.
  bool avoids_waits() const { return dtype != c10::kHalf && at::isAccelerator(device.type()); }

  /// The choice between `Host` and `Device` may depend on timing, since both give the same bits.
  Decider decider(const at::Tensor& found_inf) const {
    if (device.is_cpu() || !at::isAccelerator(found_inf.device().type())) return Decider::Host;
    const auto is_fused = [](const OptimizerRef& each) { return each.fused_step != nullptr; };
    if (!std::ranges::all_of(optimizers, is_fused)) {
      return avoids_waits() ? Decider::Nobody : Decider::Host;
    }
    if (options.scheduler && !avoids_waits()) return Decider::Host;
    // Never the first: fused SGD would keep uninitialised momentum if it skipped that one.
    const bool is_routine =
        has_stepped && skips.recent() < suspect_skips && !overflow_locator.is_open();
    return is_routine ? Decider::Device : Decider::Host;
  }

  /// 1 on every rank if a gradient is not finite on any, and else 0.
  at::Tensor unscale_and_find_nonfinite(const LocalGradients& local) {
    const at::NoGradGuard no_grad;
    const at::Tensor found_inf =
        dtype == c10::kHalf
            ? scaler.unscale_({.id = this, .parameters = [&] { return local.parameters; }})
            : find_nonfinite(dense_gradients(local.parameters), device);
    // Replicas have the same gradients, and so agree unasked. The scaler holds this same tensor.
    if (options.parallelism.shards) {
      found_inf.copy_(sum_over_ranks(found_inf, device, options.parallelism).clamp_max(1));
    }
    return found_inf;
  }

  void update_unless(bool skipped, const LocalGradients& local) {
    skips.add(skipped);
    // Named now, since clipping would spread a NaN to every gradient.
    const std::string culprit = skips.exact() >= max_skips ? first_nonfinite(local) : "";
    scaler.update();
    measure_and_clip(local);
    const std::string layer = overflow_locator.after_update(skips.exact(), scaler);
    if (skips.exact() >= max_skips) give_up(culprit, layer);
    if (!skipped) {
      step();
      return;
    }
    // As when the device skips, and the host does not know.
    if (options.scheduler && avoids_waits()) options.scheduler();
    warn_of_skips(1);
  }

  void step() {
    for (const OptimizerRef& optimizer : optimizers) optimizer.step();
    has_stepped = true;
    if (options.scheduler) options.scheduler();
  }

  [[noreturn]] void give_up(const std::string& culprit, const std::string& layer) const {
    const bool scales = dtype == c10::kHalf;
    fail(
        "{} updates in a row were skipped, and the gradient of {} is still not finite{}. The "
        "forward pass or the loss is producing NaN or infinity: check the data and the learning "
        "rate{}.{}",
        skips.exact(), culprit,
        scales ? fmt::format(" at a loss scale of {:g}", scaler.get_scale()) : "",
        scales ? ", or use bfloat16" : "",
        layer.empty() ? ""
                      : fmt::format(" The first non-finite value comes from {}{}.", layer,
                                    dtype == c10::kFloat ? "" : ", which dlrt.keep_fp32 may fix"));
  }

  void measure_and_clip(const LocalGradients& local) {
    if (!options.clip_norm && !options.track_norm) return;
    const at::NoGradGuard no_grad;
    for (const at::Tensor& parameter : local.parameters) {
      at::Tensor& gradient = parameter.mutable_grad();
      // A norm needs repeated rows summed.
      if (gradient.defined() && gradient.is_sparse()) gradient = gradient.coalesce();
    }
    const std::vector<at::Tensor> gradients = dense_gradients(local.parameters);
    grad_norm = options.parallelism.shards ? norm_of_shards(local, options.parallelism)
                                           : total_norm(gradients);
    if (options.clip_norm) clip_to_norm(gradients, grad_norm, *options.clip_norm);
  }

  std::string first_nonfinite(const LocalGradients& local) const {
    const NamedTensors named = named_parameters();
    for (size_t i = 0; i < named.size(); ++i) {
      for (const at::Tensor& gradient : dense_gradients({&local.parameters[i], 1})) {
        if (!gradient.isfinite().all().is_nonzero()) return named[i].first;
      }
    }
    return "a parameter";
  }
};

MixedPrecision::MixedPrecision(std::vector<OptimizerRef> optimizers, MixedPrecisionOptions options)
    : impl_(std::make_unique<Impl>(std::move(optimizers), std::move(options))) {}

MixedPrecision::~MixedPrecision() = default;

c10::ScalarType MixedPrecision::dtype() const {
  return impl_->dtype;
}

c10::Device MixedPrecision::device() const {
  return impl_->compute_device;
}

GradScaler& MixedPrecision::scaler() {
  return impl_->scaler;
}

const at::Tensor& MixedPrecision::grad_norm() const {
  return impl_->grad_norm;
}

const at::Tensor& MixedPrecision::loss() const {
  const auto& global = impl_->global;
  if (!global) fail("the loss of a global batch is known only if MixedPrecision has a loader");
  if (!global->loss().defined())
    fail("there is no loss yet. Read it once backward() has returned true.");
  return global->loss();
}

int64_t MixedPrecision::skipped_steps() const {
  return impl_->skips.total();
}

Autocast MixedPrecision::autocast() {
  before_forward();
  return {impl_->compute_device.type(), impl_->dtype};
}

void MixedPrecision::before_forward() {
  // Not at construction, since weights may be loaded between that and the first step.
  if (!impl_->statistics.backup.defined()) impl_->mend_statistics();
}

bool MixedPrecision::backward(const at::Tensor& loss, const std::optional<at::Tensor>& weight) {
  require_no_capture("MixedPrecision.backward()");
  const std::vector<at::Tensor> parameters = impl_->parameters();
  if (auto& global = impl_->global) {
    const auto gradients = global->add(parameters, loss, weight, impl_->scaler);
    if (!gradients) return false;
    impl_->mend_statistics();
    if (!dense_gradients(gradients->parameters).empty()) {
      impl_->update(*gradients);
    } else if (impl_->options.scheduler) {  // Every micro-batch was left out.
      impl_->options.scheduler();
    }
    return true;
  }
  impl_->window.add(parameters, loss, weight, impl_->scaler);
  impl_->mend_statistics();
  if (!impl_->window.full()) {
    // A backward pass in a CUDA graph leaves gradients in memory that its next replay overwrites.
    if (impl_->device.is_cuda()) impl_->window.copy_gradients();
    return false;
  }
  impl_->update(impl_->window.end(parameters));
  return true;
}

bool MixedPrecision::flush() {
  const auto& global = impl_->global;
  require(!global || !global->is_open(),
          "flush() cannot end a loader's global batch early. Leave the call out: an epoch's last "
          "global batch ends with its last micro-batch.");
  if (impl_->window.count() == 0) return false;
  // After a restore, a flush may be the first thing that the scaler sees.
  const std::vector<at::Tensor> parameters = impl_->parameters();
  impl_->scaler.scale(parameters.front().detach().new_ones({}));
  impl_->update(impl_->window.end(parameters));
  return true;
}

Value MixedPrecision::state_dict() const {
  impl_->require_unspoiled();
  impl_->warn_of_skips(impl_->skips.total());
  return outline();
}

Value MixedPrecision::outline() const {
  const NamedTensors named = impl_->window.count() > 0 ? impl_->named_parameters() : NamedTensors();
  const at::Tensor& backup = impl_->statistics.backup;
  return Value::Dict{{"scaler", impl_->scaler.state_dict()},
                     {"skips", impl_->skips.exact()},
                     {"skipped_steps", impl_->skips.total()},
                     {"statistics", backup.defined() ? Value(backup) : Value()},
                     {"window", impl_->window.state_dict(named, impl_->scaler.get_scale())}};
}

bool MixedPrecision::is_elastic() const {
  return impl_->global && !impl_->options.parallelism.shards;
}

std::vector<std::string> MixedPrecision::mismatches(const Value& saved) const {
  if (impl_->global && saved.at("window").at("count").as<int64_t>() > 0) {
    return {
        "It was saved in the middle of an accumulation window, which cannot become a loader's "
        "global batch. Resume once without loader=, and switch at a checkpoint after an update."};
  }
  return Window::mismatches(saved.at("window"), impl_->named_parameters());
}

std::optional<Value> MixedPrecision::reshard(const Value& saved, const SavedRanks& ranks) const {
  SavedRanks windows = ranks;
  windows.state_of = [&](int rank) { return ranks.state_of(rank).at("window"); };
  const std::optional<Value> window =
      impl_->window.reshard(saved.at("window"), windows, impl_->named_parameters());
  if (!window) return std::nullopt;
  Value::Dict state = saved.as<Value::Dict>();
  for (auto& [key, value] : state) {
    if (path_part(key) == "window") value = *window;
  }
  return state;
}

void MixedPrecision::load_state_dict(const Value& state) {
  if (const auto problems = mismatches(state); !problems.empty()) fail("{}", problems.front());
  // A run that moves from bf16 to fp16, as to an older GPU, has no scale to take over.
  if (const Value& scaler = state.at("scaler"); impl_->scaler.mismatches(scaler).empty()) {
    impl_->scaler.load_state_dict(scaler);
  }
  const Value* total = state.find("skipped_steps");
  impl_->skips.set(state.at("skips").as<int64_t>(), total != nullptr ? total->as<int64_t>() : 0);
  impl_->has_warned = impl_->skips.total() > 0;
  impl_->is_spoiled.reset();
  impl_->spoiled_updates.set(0, 0);
  impl_->has_stepped = false;
  const Value& backup = state.at("statistics");
  impl_->statistics.backup = backup.is_none() ? at::Tensor() : backup.as<at::Tensor>();
  impl_->window.load_state_dict(state.at("window"), impl_->named_parameters(),
                                impl_->scaler.get_scale());
}

}  // namespace dlrt
