#include <ATen/core/grad_mode.h>

#include <unordered_map>

#include "dlrt/stateful.h"

namespace dlrt {
namespace {

class ModelState final : public Stateful {
 public:
  explicit ModelState(std::function<NamedTensors()> list) : list_(std::move(list)) {}

  Role role() const override { return Role::Model; }

  Value state_dict() const override {
    Value::Dict state;
    for (auto& [name, tensor] : list_()) {
      if (tensor.defined()) state.emplace_back(std::move(name), std::move(tensor));
    }
    return state;
  }

  void load_state_dict(const Value& state) override {
    const at::NoGradGuard no_grad;
    const NamedTensors listed = list_();
    const std::unordered_map<std::string, at::Tensor> tensors(listed.begin(), listed.end());
    for (const auto& [name, value] : state.as<Value::Dict>()) {
      tensors.at(name.as<std::string>()).copy_(value.as<at::Tensor>());
    }
  }

  std::vector<at::Tensor> parameters() const override {
    std::vector<at::Tensor> trainable;
    for (auto& [name, tensor] : list_()) {
      if (tensor.defined() && tensor.requires_grad()) trainable.push_back(std::move(tensor));
    }
    return trainable;
  }

 private:
  std::function<NamedTensors()> list_;
};

}  // namespace

std::shared_ptr<Stateful> model_state(std::function<NamedTensors()> list) {
  return std::make_shared<ModelState>(std::move(list));
}

}  // namespace dlrt
