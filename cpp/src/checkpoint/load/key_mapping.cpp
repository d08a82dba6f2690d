#include "checkpoint/load/key_mapping.h"

#include <set>

#include "support/optimizer_tree.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

Value::Dict renamed_keys(const Value::Dict& entries, const RenameKey& rename) {
  Value::Dict result;
  std::map<std::string, std::string> origins;
  for (const auto& [key, value] : entries) {
    const std::string old = path_part(key);
    const std::optional<std::string> name = rename(old);
    if (!name) continue;
    if (const auto [first, is_new] = origins.emplace(*name, old); !is_new) {
      fail<CheckpointError>(
          "rename maps both \"{}\" and \"{}\" to \"{}\". Return None for the one to leave out.",
          first->second, old, *name);
    }
    result.emplace_back(*name, value);
  }
  return result;
}

}  // namespace

const Stateful* KeyMapping::object_named(const std::string& name) const {
  const auto found = std::ranges::find(objects_, name, &State::value_type::first);
  return found != objects_.end() ? found->second.get() : nullptr;
}

Value KeyMapping::with_entry_names(const Value& entries) {
  if (!rename_) return entries;
  std::map<std::string, std::optional<std::string>> asked;
  std::set<std::optional<std::string>> taken;
  for (const auto& [key, value] : entries_of(entries))
    taken.insert(asked[path_part(key)] = rename_(path_part(key)));
  for (const auto& [old, name] : asked) {
    const bool stays = object_named(old) != nullptr && !taken.contains(old) &&
                       (!name || object_named(*name) == nullptr);
    entry_names_.emplace(old, stays ? old : name);
  }
  return renamed_keys(entries_of(entries),
                      [&](const std::string& old) { return entry_names_.at(old); });
}

Value KeyMapping::with_keys(const Stateful& object, const Value& tree) const {
  if (!rename_ || dict_in(tree) == nullptr) return tree;
  if (object.role() == Stateful::Role::Model) return renamed_keys(entries_of(tree), rename_);
  if (!OptimizerTree::matches(tree)) return tree;

  // A parameter's name is `<model>.<key>`, or `#<position>` if it is in no model.
  const RenameKey rename_parameter = [&](const std::string& name) -> std::optional<std::string> {
    const size_t dot = name.find('.');
    if (dot == std::string::npos) return name;
    const auto entry = entry_names_.find(name.substr(0, dot));
    const auto model = entry != entry_names_.end() ? entry->second : std::nullopt;
    const auto key = rename_(name.substr(dot + 1));
    return model && key ? std::optional(*model + "." + *key) : std::nullopt;
  };
  OptimizerTree optimizer = OptimizerTree::from(tree);
  optimizer.state = renamed_keys(optimizer.state, rename_parameter);
  for (OptimizerTree::Parameter& each : optimizer.parameters)
    each.name = rename_parameter(each.name).value_or("");
  std::erase_if(optimizer.parameters, [](const auto& each) { return each.name.empty(); });
  return optimizer.to_value();
}

}  // namespace dlrt
