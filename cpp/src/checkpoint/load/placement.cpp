#include "checkpoint/load/placement.h"

#include <algorithm>

#include "support/device.h"
#include "support/optimizer_tree.h"

namespace dlrt {

Placement::Placement(const Stateful& object, const Value& live) {
  // A model or a lone tensor copies what it is given into what it has.
  if (object.role() == Stateful::Role::Model || live.get_if<at::Tensor>() != nullptr) return;
  const std::vector<c10::Device> in_use = devices_in_use();
  if (in_use.empty()) return;
  const c10::Device current = with_index(in_use.front().type());
  accelerator_ = std::ranges::count(in_use, current) > 0 ? current : in_use.front();

  if (object.role() != Stateful::Role::Optimizer) return;
  const std::vector<at::Tensor> parameters = object.parameters();
  const std::vector<OptimizerTree::Parameter> names = OptimizerTree::from(live).parameters;
  for (size_t i = 0; i < std::min(names.size(), parameters.size()); ++i) {
    by_parent_.emplace(std::string(OptimizerTree::state_path) + names[i].name,
                       parameters[i].device());
  }
}

c10::Device Placement::device_for(const std::string& path, const TensorRecord& record) const {
  if (!accelerator_ || record.device == "cpu") return c10::kCPU;
  for (std::string parent = path; !parent.empty(); parent.resize(parent.rfind('/'))) {
    if (const auto known = by_parent_.find(parent); known != by_parent_.end()) return known->second;
  }
  return *accelerator_;
}

}  // namespace dlrt
