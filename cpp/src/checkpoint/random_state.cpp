#include "checkpoint/random_state.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

namespace dlrt {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state_of(at::Generator generator, const Value& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state.as<at::Tensor>());
}

}  // namespace

Value RandomState::state_dict() const {
  Value::Dict state;
  state.emplace_back("cpu", state_of(at::detail::getDefaultCPUGenerator()));
  if (others_) state.emplace_back("others", others_->state_dict());
  return state;
}

void RandomState::load_state_dict(const Value& state) {
  set_state_of(at::detail::getDefaultCPUGenerator(), state.at("cpu"));
  if (const Value* others = state.find("others"); others != nullptr && others_) {
    others_->load_state_dict(*others);
  }
}

}  // namespace dlrt
