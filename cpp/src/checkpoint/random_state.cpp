#include "checkpoint/random_state.h"

#include <ATen/Context.h>

#include <mutex>

#include "support/device.h"

namespace dlrt {
namespace {

at::Tensor state_of(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state_of(c10::Device device, const Value& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state.as<at::Tensor>());
}

/// The saved generators of one type of device go to those in use, in order, so a run that moves
/// from cuda:0 to cuda:1 takes its own along.
void set_device_states(const Value& saved) {
  const std::vector<c10::Device> devices = devices_in_use();
  if (devices.empty()) return;
  const Value* found = saved.find(DeviceTypeName(devices[0].type(), true));
  if (found == nullptr) return;
  const auto& states = found->as<Value::Dict>();
  const auto by_index = [&](const c10::Device& device) {
    return std::ranges::find(states, device.index(),
                             [](const auto& entry) { return entry.first.template as<int64_t>(); });
  };
  for (size_t i = 0; i < devices.size(); ++i) {
    if (states.size() == devices.size()) {
      set_state_of(devices[i], states[i].second);
    } else if (const auto own = by_index(devices[i]); own != states.end()) {
      set_state_of(devices[i], own->second);
    }
  }
}

}  // namespace

Value RandomState::state_dict() const {
  Value::Dict state;
  state.emplace_back("cpu", state_of(c10::kCPU));
  if (const std::vector<c10::Device> devices = devices_in_use(); !devices.empty()) {
    Value::Dict states;
    for (const c10::Device& device : devices) {
      states.emplace_back(int64_t{device.index()}, state_of(device));
    }
    state.emplace_back(DeviceTypeName(devices[0].type(), true), std::move(states));
  }
  if (others_) state.emplace_back("others", others_->state_dict());
  return state;
}

void RandomState::load_state_dict(const Value& state) {
  set_state_of(c10::kCPU, state.at("cpu"));
  set_device_states(state);
  if (const Value* others = state.find("others"); others != nullptr && others_) {
    others_->load_state_dict(*others);
  }
}

}  // namespace dlrt
