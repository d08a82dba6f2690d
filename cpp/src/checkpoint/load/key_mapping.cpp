#include "checkpoint/load/key_mapping.h"

#include <map>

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

Value KeyMapping::with_entry_names(const Value& entries) const {
  if (!rename_) return entries;
  return renamed_keys(entries_of(entries), [&](const std::string& name) {
    return object_named(name) != nullptr ? name : rename_(name);
  });
}

Value KeyMapping::with_keys(const Stateful& object, const Value& tree) const {
  if (!rename_ || dict_in(tree) == nullptr) return tree;
  if (object.role() == Stateful::Role::Model) return renamed_keys(entries_of(tree), rename_);
  if (!OptimizerTree::matches(tree)) return tree;

  // A parameter's name is `<model>.<key>`, or `#<position>` if it is in no model.
  const RenameKey rename_parameter = [&](const std::string& name) -> std::optional<std::string> {
    const size_t dot = name.find('.');
    if (dot == std::string::npos) return name;
    const std::string saved_model = name.substr(0, dot);
    const auto model = object_named(saved_model) != nullptr ? saved_model : rename_(saved_model);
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
