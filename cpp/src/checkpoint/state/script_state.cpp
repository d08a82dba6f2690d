#include "checkpoint/state/script_state.h"

#include <ATen/core/grad_mode.h>

#include <map>
#include <set>

#include "checkpoint/format/shard.h"
#include "checkpoint/format/storable.h"
#include "support/fingerprint.h"
#include "support/optimizer_tree.h"
#include "support/tree.h"

namespace dlrt {
namespace {

constexpr size_t largest_copied_tensor = size_t{64} << 10;
constexpr size_t most_copied_bytes = size_t{4} << 20;

/// Gives `small` or `large` each tensor of an object's tree, and puts the result in its place.
template <class Small, class Large>
Value by_tensor_size(const std::string& name, const Value& tree, const Small& small,
                     const Large& large) {
  size_t copied = 0;
  return rewrite(tree, name,
                 [&](const std::string& path, const Value& node) -> std::optional<Value> {
                   if (const auto shard = Shard::in(node)) return large(shard->local);
                   const auto* tensor = node.get_if<at::Tensor>();
                   if (tensor == nullptr) return std::nullopt;
                   check_storable(path, *tensor);
                   if (tensor->nbytes() > largest_copied_tensor || copied > most_copied_bytes)
                     return large(*tensor);
                   copied += tensor->nbytes();
                   return small(*tensor);
                 });
}

bool has_bulk_role(const Stateful& object) {
  return object.role() == Stateful::Role::Model || object.role() == Stateful::Role::Optimizer;
}

bool is_per_rank(const Stateful& object, const Edit& edit) {
  return object.is_per_rank() ||
         (!edit.path.empty() &&
          std::ranges::count(object.per_rank_keys(), path_part(edit.path.front())) > 0);
}

auto entry_named(const State& state, const std::string& name) {
  return std::ranges::find(state, name, &State::value_type::first);
}

}  // namespace

Value with_large_tensors_left_out(const std::string& name, const Value& tree) {
  return by_tensor_size(
      name, tree, [](const at::Tensor& tensor) -> Value { return tensor.detach().clone(); },
      [](const at::Tensor&) { return large_tensor(); });
}

ScriptState::ScriptState(const State& state, Scope scope) : state_(&state) {
  for (const auto& [name, object] : state) {
    std::optional<Value>& tree = trees_.emplace_back(object->script_state());
    if (!tree && scope == Scope::All && !has_bulk_role(*object)) tree = object->outline();
    if (tree) tree = with_large_tensors_left_out(name, *tree);
  }
}

ScriptState::Changes ScriptState::changes_to(const ScriptState& other, bool has_peers) const {
  Changes changes;
  for (size_t index = 0; index < trees_.size(); ++index) {
    const std::optional<Value>& before = trees_[index];
    const std::optional<Value>& after = other.trees_[index];
    if (!before || !after) continue;
    const std::string& name = (*state_)[index].first;
    const Stateful& object = *(*state_)[index].second;
    Edits edits;
    const bool is_complete = add_edits(name, inlined(*before), inlined(*after), edits);
    if (edits.empty() && !has_bulk_role(object) && !has_large_tensor(*before))
      changes.spares_some = true;
    const size_t own = std::erase_if(
        edits, [&](const Edit& edit) { return has_peers && is_per_rank(object, edit); });
    changes.is_complete = changes.is_complete && is_complete && own == 0;
    std::ranges::move(edits, std::back_inserter(changes.edits));
  }
  return changes;
}

const Value* ScriptState::tree_of(const std::string& object) const {
  const auto entry = entry_named(*state_, object);
  if (entry == state_->end()) return nullptr;
  const std::optional<Value>& tree = trees_[entry - state_->begin()];
  return tree ? &*tree : nullptr;
}

Edits ScriptState::values_at(const Edits& edits) const {
  Edits values;
  for (const Edit& edit : edits) {
    const Value* tree = tree_of(edit.object);
    const Value* value = tree != nullptr ? value_at(*tree, edit.path) : nullptr;
    if (tree == nullptr || (value != nullptr && has_large_tensor(*value))) continue;
    values.emplace_back(edit).value =
        value != nullptr ? std::optional(inlined(*value)) : std::nullopt;
  }
  return values;
}

bool ScriptState::is_optimizer(const std::string& object) const {
  const auto entry = entry_named(*state_, object);
  return entry != state_->end() && entry->second->role() == Stateful::Role::Optimizer;
}

bool ScriptState::acts_only_at_update(const std::string& object) const {
  const Value* tree = tree_of(object);
  return is_optimizer(object) ||
         (tree != nullptr && value_at(*tree, {"last_epoch"}) != nullptr &&
          entry_named(*state_, object)->second->role() == Stateful::Role::Other);
}

void apply_edits(const State& state, const Edits& edits) {
  const at::NoGradGuard no_grad;
  std::map<std::string, std::vector<const Edit*>> by_object;
  for (const Edit& edit : edits) by_object[edit.object].push_back(&edit);
  for (const auto& [name, object] : state) {
    const auto own = by_object.find(name);
    if (own == by_object.end()) continue;
    if (const std::optional<Value> tree = object->script_state()) {
      object->load_script_state(edited(*tree, own->second));
    } else if (!has_bulk_role(*object)) {
      object->load_state_dict(edited(object->state_dict(), own->second));
    }
  }
}

BulkChecksum::BulkChecksum(const State& state) {
  std::vector<at::Tensor> steady;
  std::vector<at::Tensor> moving;
  const auto into = [](std::vector<at::Tensor>& list) {
    return [&list](const at::Tensor& tensor) { return Value(list.emplace_back(tensor)); };
  };
  const auto skip = [](const at::Tensor&) { return Value(); };
  for (const auto& [name, object] : state) {
    if (!has_bulk_role(*object)) {
      const std::optional<Value> tree = object->script_state();
      by_tensor_size(name, tree ? *tree : object->outline(), skip, into(tree ? steady : moving));
      continue;
    }
    const std::vector<std::string> listed = object->per_rank_keys();
    const std::set<std::string> buffer_keys(listed.begin(), listed.end());
    const Value tree = object->state_dict();
    for (const auto& [key, value] : tree.as<Value::Dict>()) {
      if (object->role() == Stateful::Role::Optimizer &&
          path_part(key) == OptimizerTree::groups_key)
        continue;
      const auto add = into(buffer_keys.contains(path_part(key)) ? moving : steady);
      by_tensor_size(name, value, add, add);
    }
  }
  weights = Fingerprints(steady).get();
  buffers = Fingerprints(moving).get();
}

}  // namespace dlrt
