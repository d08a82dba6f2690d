#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "dlrt/checkpoint.h"

namespace dlrt {

/// Notices that other weights, such as an average, were loaded into a model after the last step.
/// It reads two version counters a model, which is cheap enough for every step.
class WeightWatch {
 public:
  void watch(const State& state) {
    models_.clear();
    for (const auto& [name, object] : state) {
      if (object->role() == Stateful::Role::Optimizer) continue;
      const std::vector<at::Tensor> parameters = object->parameters();
      if (parameters.empty() || std::ranges::any_of(parameters, &at::Tensor::is_inference))
        continue;
      models_.push_back({name, {parameters.front(), parameters.back()}});
    }
  }

  void note_step() {
    for (Model& model : models_) model.versions = model.read_versions();
    armed_ = true;
  }

  /// An optimizer is about to change the weights, which is no replacement.
  void note_update() { armed_ = false; }

  /// The name of a model whose first and last parameters have both changed, or null.
  const std::string* replaced() const {
    for (const Model& model : models_) {
      const auto now = model.read_versions();
      if (armed_ && now[0] != model.versions[0] && now[1] != model.versions[1]) return &model.name;
    }
    return nullptr;
  }

 private:
  struct Model {
    std::string name;
    std::array<at::Tensor, 2> ends;
    std::array<int64_t, 2> versions{};

    std::array<int64_t, 2> read_versions() const {
      return {ends[0]._version(), ends[1]._version()};
    }
  };

  std::vector<Model> models_;
  bool armed_ = false;
};

}  // namespace dlrt
