#include <unordered_map>

#include "dlrt/optim.h"
#include "frontend/counted_state.h"
#include "frontend/optimizer_fields.h"
#include "support/optimizer_tree.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

using Betas = std::tuple<double, double>;

Value as_python(double number) {
  return number;
}
Value as_python(bool flag) {
  return flag;
}
Value as_python(const Betas& betas) {
  return Value::Tagged{"tuple", {std::get<0>(betas), std::get<1>(betas)}};
}
Value as_python(int64_t step) {
  return at::full({}, step, c10::kFloat);
}
Value as_python(const at::Tensor& moment) {
  return moment.defined() ? Value(moment) : Value();
}

void take_option(double& number, const Value& saved) {
  number = number_in(saved);
}
void take_option(bool& flag, const Value& saved) {
  flag = saved.as<bool>();
}
void take_option(Betas& betas, const Value& saved) {
  const auto* tuple = saved.get_if<Value::Tagged>();
  const Value::List& items = tuple != nullptr ? tuple->items : saved.as<Value::List>();
  betas = {number_in(items.at(0)), number_in(items.at(1))};
}

void take_moment(int64_t& step, const Value& saved, const at::Tensor& /*parameter*/) {
  step = static_cast<int64_t>(number_in(saved));
}
void take_moment(at::Tensor& moment, const Value& saved, const at::Tensor& parameter) {
  moment = saved.as<at::Tensor>();
  // A fused kernel would pair the wrong elements of tensors that are laid out differently.
  if (moment.strides() != parameter.strides() || moment.device() != parameter.device() ||
      moment.dtype() != parameter.dtype()) {
    moment = at::empty_like(parameter).copy_(moment);
  }
}

/// An `OptimizerTree` for the class that `Fields` describes.
template <class Fields>
class OptimizerState final : public Stateful {
 public:
  explicit OptimizerState(torch::optim::Optimizer& optimizer)
      : optimizer_(optimizer), fused_(dynamic_cast<FusedOptimizer*>(&optimizer)) {}

  Role role() const override { return Role::Optimizer; }
  bool fenced() const override { return fused_ != nullptr; }
  std::vector<at::Tensor> parameters() const override {
    return optimizer_ref(optimizer_).parameters();
  }

  void join(const Registration& registration) override {
    weights_ = registration.weights;
    if (fused_ != nullptr) fused_->fences.add(registration.fence);
  }

  Value state_dict() const override {
    const std::vector<std::string> known = names();
    OptimizerTree tree{.class_name = Fields::name};
    for (auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const std::string& name = known[tree.parameters.size()];
        tree.parameters.push_back({name, std::ssize(tree.param_groups), parameter.sizes().vec()});
        const auto state = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (state != optimizer_.state().end())
          tree.state.emplace_back(name, moments_of(*state->second));
      }
      tree.param_groups.emplace_back(options_of(group.options()));
    }
    return tree.to_value();
  }

  std::vector<std::string> mismatches(const Value& saved) const override {
    const OptimizerTree tree = OptimizerTree::from(saved);
    for (const Value& group : tree.param_groups) {
      for (const std::string_view option : {"maximize", "decoupled_weight_decay"}) {
        const Value* given = group.find(option);
        if (given == nullptr || !given->as<bool>()) continue;
        if (option != "maximize" && std::is_same_v<Fields, fields::AdamW>) continue;
        return {fmt::format("It was saved with {}=True, which LibTorch's {} lacks.", option,
                            Fields::name)};
      }
    }
    return {};
  }

  std::optional<Value> script_state() const override {
    Value::List groups;
    for (auto& group : optimizer_.param_groups()) groups.push_back(options_of(group.options()));
    return groups;
  }

  std::optional<Value> settings() const override {
    Value::List groups = script_state().value_or(Value()).template as<Value::List>();
    // Adagrad makes its state when it is constructed.
    if (!optimizer_.state().empty() && !std::is_same_v<Fields, fields::Adagrad>) {
      Value::Dict first = groups.at(0).as<Value::Dict>();
      first.emplace_back("dlrt.trained", Value());
      groups.front() = std::move(first);
    }
    return groups;
  }

  void load_script_state(const Value& groups) override {
    for (size_t i = 0; i < optimizer_.param_groups().size(); ++i) {
      const Value& group = groups.as<Value::List>().at(i);
      Fields::options(static_cast<Options&>(optimizer_.param_groups()[i].options()),
                      [&](const char* key, auto& field) { take_option(field, group.at(key)); });
    }
  }

  void load_state_dict(const Value& saved) override {
    const at::NoGradGuard no_grad;
    if (fused_ != nullptr) fused_->fences.wait();
    const OptimizerTree tree = OptimizerTree::from(saved);
    load_script_state(tree.param_groups);

    std::unordered_map<std::string_view, const Value*> moments;
    for (const auto& [name, entry] : tree.state) {
      moments.emplace(name.template as<std::string>(), &entry);
    }
    // Adagrad makes its state when it is constructed, and the others at their first step.
    if (!std::is_same_v<Fields, fields::Adagrad>) optimizer_.state().clear();
    const std::vector<std::string> known = names();
    const std::vector<at::Tensor> members = parameters();
    for (size_t i = 0; i < members.size(); ++i) {
      const auto entry = moments.find(known[i]);
      if (entry == moments.end()) continue;
      auto state = std::make_unique<State>();
      bool has_any = false;
      Fields::moments(*state, [&](const char* key, auto& field) {
        const Value* value = entry->second->find(key);
        if (value == nullptr || value->is_none()) return;
        take_moment(field, *value, members[i]);
        has_any = true;
      });
      if (has_any) optimizer_.state()[members[i].unsafeGetTensorImpl()] = std::move(state);
    }
  }

 private:
  using Options = typename Fields::Options;
  using State = typename Fields::State;

  std::vector<std::string> names() const {
    std::vector<std::string> result;
    for (auto& [name, parameter] :
         named_among(weights_ ? weights_() : NamedTensors(), parameters())) {
      result.push_back(std::move(name));
    }
    return result;
  }

  Value options_of(torch::optim::OptimizerOptions& options) const {
    Value::Dict entries;
    Fields::options(static_cast<Options&>(options), [&](const char* key, const auto& field) {
      entries.emplace_back(key, as_python(field));
    });
    // So that Python goes on with the same kernel, and puts the step counts where that needs them.
    if (fused_ != nullptr) entries.insert(entries.end(), {{"fused", true}, {"foreach", Value()}});
    return entries;
  }

  static Value moments_of(torch::optim::OptimizerParamState& state) {
    const auto* counted = dynamic_cast<const CountedState*>(&state);
    Value::Dict entries;
    Fields::moments(static_cast<State&>(state), [&](std::string_view key, const auto& field) {
      Value value = counted != nullptr && key == "step" ? Value(counted->count) : as_python(field);
      if (!value.is_none()) entries.emplace_back(std::string(key), std::move(value));
    });
    return entries;
  }

  torch::optim::Optimizer& optimizer_;
  FusedOptimizer* fused_;
  std::function<NamedTensors()> weights_;
};

template <class First, class... Rest>
std::shared_ptr<Stateful> state_by_options(torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<const typename First::Options*>(&optimizer.defaults()) != nullptr) {
    return std::make_shared<OptimizerState<First>>(optimizer);
  }
  if constexpr (sizeof...(Rest) > 0) return state_by_options<Rest...>(optimizer);
  fail<std::invalid_argument>(
      "optimizer_state takes SGD, Adam, AdamW, RMSprop and Adagrad. For another optimizer, "
      "implement dlrt::Stateful.");
}

}  // namespace

std::shared_ptr<Stateful> optimizer_state(torch::optim::Optimizer& optimizer) {
  return state_by_options<fields::Sgd, fields::Adam, fields::AdamW, fields::RmsProp,
                          fields::Adagrad>(optimizer);
}

}  // namespace dlrt
