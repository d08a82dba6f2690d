#include "amp/window.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>

#include "amp/gradients.h"
#include "amp/window_reshard.h"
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

at::Tensor gradient_for(const at::Tensor& parameter, const at::Tensor& saved) {
  if (saved.is_sparse()) return saved.to(parameter.device(), parameter.scalar_type(), false, true);
  // A device may have no room for a second copy.
  const bool adopt = !saved.is_cpu() && saved.device() == parameter.device() &&
                     saved.dtype() == parameter.dtype() && saved.strides() == parameter.strides();
  return adopt ? saved : at::empty_like(parameter).copy_(saved);
}

}  // namespace

void require_scalar_loss(const at::Tensor& loss) {
  require(loss.numel() == 1, "the loss must be a scalar, but it has {} elements. Take its mean.",
          loss.numel());
  require(loss.requires_grad(), "the loss does not require grad. Was it computed under no_grad()?");
}

at::Tensor checked_weight(const at::Tensor& weight, const at::Tensor& loss) {
  require(weight.numel() == 1, "weight must be a scalar, but it has {} elements", weight.numel());
  const auto wide = loss.scalar_type() == c10::kDouble ? c10::kDouble : c10::kFloat;
  at::Tensor own = weight.detach().reshape({}).to(wide);
  if (own.is_cpu()) {
    const auto number = own.item<double>();
    require(number >= 0 && std::isfinite(number), "weight must be 0 or more, not {}", number);
  }
  return own;
}

Window::Window(int64_t length, const Parallelism& parallelism)
    : length_(length), parallelism_(parallelism) {
  prepare_next();
}

/// Told after a backward pass, and not in `autocast`, which a loop in fp32 may leave out.
void Window::prepare_next() {
  if (length_ > 1 && parallelism_.set_sync)
    parallelism_.set_sync(count_ + 1 >= length_, count_ == 0);
}

void Window::hold(const std::vector<at::Tensor>& parameters, bool may_be_saved) {
  const std::vector<at::Tensor> local = may_be_saved && parallelism_.shards
                                            ? LocalGradients(parameters, parallelism_).parameters
                                            : std::vector<at::Tensor>();
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor gradient = std::exchange(parameters[i].mutable_grad(), {});
    if (!gradient.defined()) continue;
    held_[parameters[i].unsafeGetTensorImpl()] = {gradient,
                                                  local.empty() ? gradient : local[i].grad()};
  }
}

void Window::hand_back(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    auto held = held_.extract(parameter.unsafeGetTensorImpl());
    parameter.mutable_grad() = held ? std::move(held.mapped().gradient) : at::Tensor();
  }
  held_.clear();
}

void Window::add(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                 const std::optional<at::Tensor>& weight, GradScaler& scaler) {
  require_scalar_loss(loss);
  at::Tensor share = loss;
  at::Tensor total = total_weight_.defined() ? total_weight_.add(1) : at::Tensor();
  if (weight) {
    const at::Tensor own = checked_weight(*weight, loss);
    share = loss.mul(own);
    total = total_weight_.defined() ? total_weight_.add(own) : own.add(count_);
  }
  if (length_ > 1) share = share.div(length_);

  hand_back(parameters);
  try {
    scaler.scale(share).backward();
  } catch (...) {
    // A loop that survives the error keeps the earlier micro-batches.
    if (count_ > 0) hold(parameters, true);
    throw;
  }
  ++count_;
  hold(parameters, !full());
  total_weight_ = std::move(total);
  averaged_ = length_ == 1 || !parallelism_.synced || parallelism_.synced();
  if (!full()) prepare_next();
}

void Window::copy_gradients() {
  for (auto& [parameter, held] : held_) {
    // FSDP's shards are in its own memory.
    if (held.local.is_same(held.gradient) && copied_.insert(parameter).second)
      held.local = held.gradient = held.gradient.clone();
  }
}

LocalGradients Window::end(const std::vector<at::Tensor>& parameters) {
  const at::NoGradGuard no_grad;
  hand_back(parameters);
  if (std::exchange(resharded_, false) || !averaged_) average_gradients(parameters, parallelism_);
  LocalGradients local(parameters, parallelism_);
  const auto length = static_cast<double>(length_);
  if (total_weight_.defined()) {
    const at::Tensor total =
        sum_over_ranks(total_weight_, parameters.front().device(), parallelism_);
    const double shares = length * static_cast<double>(parallelism_.size);
    multiply(dense_gradients(local.parameters),
             at::where(total.gt(0), total.reciprocal().mul(shares), 0.0));
  } else if (count_ != length_) {
    for (const at::Tensor& gradient : dense_gradients(local.parameters)) {
      gradient.mul_(length / static_cast<double>(count_));
    }
  }
  count_ = 0;
  copied_.clear();
  total_weight_.reset();
  prepare_next();
  return local;
}

Value Window::state_dict(const NamedTensors& parameters, double scale) const {
  Value::Dict gradients;
  Value::Dict offsets;
  for (const auto& [name, parameter] : parameters) {
    const auto held = held_.find(parameter.unsafeGetTensorImpl());
    if (held == held_.end()) continue;
    gradients.emplace_back(name, stored(held->second.local));
    if (const auto box = box_of(parameter))
      offsets.emplace_back(name, Value::List(box->first.begin(), box->first.end()));
  }
  Value::Dict state{{"count", count_},
                    {"total_weight", total_weight_.defined() ? Value(total_weight_) : Value()},
                    {"factor", scale / static_cast<double>(length_)},
                    {"gradients", std::move(gradients)}};
  if (parallelism_.size > 1 && count_ > 0) state.emplace_back("ranks", parallelism_.size);
  if (!offsets.empty()) state.emplace_back("offsets", std::move(offsets));
  if (resharded_) state.emplace_back("resharded", true);
  return state;
}

std::optional<Parallelism::Box> Window::box_of(const at::Tensor& parameter) const {
  return parallelism_.box ? parallelism_.box(parameter) : std::nullopt;
}

bool Window::fits(const Value& saved, const NamedTensors& parameters) const {
  if (ranks_of(saved) != parallelism_.size) return false;
  const auto known = index_by_name(parameters);
  const SavedWindow window(saved);
  return std::ranges::all_of(window.gradients, [&](const auto& entry) {
    const at::Tensor& parameter = known.at(entry.first);
    const SavedGradient& gradient = entry.second;
    const auto* dense = gradient.value.get_if<at::Tensor>();
    const auto box = box_of(parameter);
    if (dense == nullptr) return !box;
    if (!box) return dense->sizes() == parameter.sizes();
    return dense->sizes() == box->second && gradient.offset.value_or(box->first) == box->first;
  });
}

std::optional<Value> Window::reshard(const Value& saved, const SavedRanks& windows,
                                     const NamedTensors& parameters) const {
  if (saved.at("count").as<int64_t>() == 0 || fits(saved, parameters)) return std::nullopt;
  return plan_reshard(saved, windows, parameters, parallelism_);
}

std::vector<std::string> Window::mismatches(const Value& saved, const NamedTensors& parameters) {
  const auto known = index_by_name(parameters);
  std::vector<std::string> problems;
  for (const auto& [name, gradient] : saved.at("gradients").as<Value::Dict>()) {
    const auto parameter = known.find(name.as<std::string>());
    const auto* tensor = gradient.get_if<at::Tensor>();
    // With several ranks, it may be a shard.
    if (parameter == known.end() ||
        (tensor && ranks_of(saved) == 1 && tensor->sizes() != parameter->second.sizes())) {
      problems.push_back(fmt::format(
          "The saved gradient of {} does not match any parameter of the model.", name.describe()));
    }
  }
  return problems;
}

void Window::load_state_dict(const Value& state, const NamedTensors& parameters, double scale) {
  const bool is_plan = state.find("terms") != nullptr;
  int64_t count = state.at("count").as<int64_t>();
  if (count > 0 && !is_plan && !fits(state, parameters)) {
    const SavedRanks alone{.state_of = [&](int) { return state; }};
    if (const auto plan = plan_reshard(state, alone, parameters, parallelism_)) {
      load_state_dict(*plan, parameters, scale);
      return;
    }
    warn(
        "the accumulated gradients of {} micro-batch(es) were dropped. They were saved on {} "
        "rank(s), and some of those ranks' gradients are missing or do not match this model. To "
        "keep them when resuming on a different number of ranks, put the MixedPrecision object "
        "directly in the state of every rank's CheckpointManager.",
        count, ranks_of(state));
    count = 0;
  }

  const at::NoGradGuard no_grad;
  held_.clear();
  copied_.clear();
  total_weight_.reset();
  count_ = count;
  averaged_ = !parallelism_.synced;
  resharded_ = count_ > 0 && (is_plan || state.find("resharded") != nullptr) &&
               parallelism_.size > 1 && !parallelism_.shards;
  prepare_next();
  if (count_ == 0) return;

  const auto known = index_by_name(parameters);
  // Not 1 if the run now has another precision or window length.
  const double change = scale / static_cast<double>(length_) / state.at("factor").as<double>();
  for (const auto& [name, value] : state.at(is_plan ? "terms" : "gradients").as<Value::Dict>()) {
    const at::Tensor& parameter = known.at(name.as<std::string>());
    const at::Tensor saved = is_plan ? add_up_terms(value, parameter, box_of(parameter))
                                     : stored_gradient(value, parameter.sizes());
    const bool is_shard = parallelism_.shards && !saved.is_sparse();
    parameter.mutable_grad() =
        is_shard ? at::empty_like(parameter) : gradient_for(parameter, saved);
    hold({parameter}, true);
    const at::Tensor& local = held_.at(parameter.unsafeGetTensorImpl()).local;
    if (is_shard) local.copy_(saved);
    if (change != 1) local.mul_(change);
  }
  if (is_plan) {
    total_weight_ = share_of_weights(state, parallelism_.size);
  } else if (const Value& total = state.at("total_weight"); !total.is_none()) {
    total_weight_ = total.as<at::Tensor>().cpu();
  }
}

}  // namespace dlrt
