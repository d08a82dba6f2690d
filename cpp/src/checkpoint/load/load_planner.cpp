#include "checkpoint/load/load_planner.h"

#include <ATen/EmptyTensor.h>

#include "support/optimizer_tree.h"
#include "support/tree.h"

namespace dlrt {

Value LoadPlanner::with_stand_ins(const Value& saved, const std::string& name) {
  return rewrite(saved, name, [&](const std::string&, const Value& node) -> std::optional<Value> {
    const auto index = referent(tensor_tag, node);
    if (!index) return std::nullopt;
    at::Tensor stand_in = at::detail::empty_meta(records_[*index].shape, records_[*index].dtype);
    stand_ins_.emplace(stand_in.unsafeGetTensorImpl(), std::pair(stand_in, *index));
    return stand_in;
  });
}

Value LoadPlanner::with_whole_shapes(const Value& live) {
  return rewrite(live, "", [&](const std::string&, const Value& node) -> std::optional<Value> {
    const auto shard = Shard::in(node);
    if (!shard) return std::nullopt;
    at::Tensor stand_in = at::detail::empty_meta(shard->shape, shard->local.scalar_type());
    shards_.emplace(stand_in.unsafeGetTensorImpl(), std::pair(stand_in, *shard));
    return stand_in;
  });
}

const Shard* LoadPlanner::shard_for(const at::Tensor& stand_in) const {
  const auto found = shards_.find(stand_in.unsafeGetTensorImpl());
  return found != shards_.end() ? &found->second.second : nullptr;
}

/// A new optimizer has no state to show how it is cut, so it lists the parameters that it holds.
const Shard* LoadPlanner::shard_of_parameter(const std::string& path,
                                             const Targets& targets) const {
  if (shards_.empty() || !path.starts_with(OptimizerTree::state_path)) return nullptr;
  for (std::string name =
           std::string(OptimizerTree::held_path) + path.substr(OptimizerTree::state_path.size());
       name.starts_with(OptimizerTree::held_path); name.resize(name.rfind('/'))) {
    if (const auto held = targets.find(name); held != targets.end()) {
      return shard_for(held->second);
    }
  }
  return nullptr;
}

Value LoadPlanner::with_tensors(const Value& tree, const Value& live, bool in_place,
                                const Placement& placement) {
  Targets targets;
  rewrite(live, "", [&](const std::string& path, const Value& node) -> std::optional<Value> {
    if (const auto* tensor = node.get_if<at::Tensor>()) targets.emplace(path, *tensor);
    return std::nullopt;
  });

  const auto bind = [&](const std::string& path, size_t index) -> Value {
    const TensorRecord& record = records_[index];
    const auto found = targets.find(path);
    at::Tensor target = found != targets.end() ? found->second : at::Tensor();
    const Shard* shard = target.defined() ? shard_for(target) : shard_of_parameter(path, targets);
    if (shard == nullptr || shard->shape != record.shape) {
      if (!in_place || !target.defined() || target.sizes() != record.shape ||
          !claim(target, record, &live)) {
        return reader.read_new(index, placement.device_for(path, record));
      }
      reader.read_into(index, target);
      return target;
    }
    if (!in_place || !target.defined() || !claim(shard->local, record, &live)) {
      return shard->holding(reader.read_new(index, shard->local.device(), shard));
    }
    reader.read_into(index, shard->local, shard);
    return shard->holding(shard->local);
  };

  return rewrite(tree, "", [&](const std::string& path, const Value& node) -> std::optional<Value> {
    const auto* tensor = node.get_if<at::Tensor>();
    if (tensor == nullptr) return std::nullopt;
    if (const Shard* kept = shard_for(*tensor)) return kept->holding(kept->local);
    const auto stand_in = stand_ins_.find(tensor->unsafeGetTensorImpl());
    if (stand_in == stand_ins_.end()) return std::nullopt;
    const size_t index = stand_in->second.second;
    if (!bound_.contains(index)) bound_[index] = bind(path, index);
    return bound_[index];
  });
}

/// Live tensors may share memory that the saved ones did not, as when a dict of best weights
/// starts out as the model's own. So a storage goes to one object, and a tensor is filled once.
bool LoadPlanner::claim(const at::Tensor& live, const TensorRecord& record, const Value* owner) {
  return live.layout() == c10::kStrided && !live.is_meta() && live.scalar_type() == record.dtype &&
         live.is_non_overlapping_and_dense() &&
         owners_.emplace(live.storage().data(), owner).first->second == owner &&
         claimed_.emplace(live.const_data_ptr(), live.numel()).second;
}

}  // namespace dlrt
