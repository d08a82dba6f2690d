#include "checkpoint/load/dcp_layout.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "support/tree.h"

namespace dlrt {

Value with_dcp_keys_undone(const Value& saved, const Value& live) {
  const auto* items = saved.get_if<Value::List>();
  if (const auto* own = live.get_if<Value::List>(); items != nullptr && own != nullptr) {
    Value::List result = *items;
    for (size_t i = 0; i < std::min(result.size(), own->size()); ++i)
      result[i] = with_dcp_keys_undone(result[i], (*own)[i]);
    return result;
  }
  const auto* tagged = live.get_if<Value::Tagged>();
  const bool is_mapping =
      tagged != nullptr &&
      (tagged->tag == "Counter" || tagged->tag == "OrderedDict" || tagged->tag == "defaultdict");
  const auto* own = (is_mapping ? tagged->items.at(0) : live).get_if<Value::Dict>();
  if (saved.get_if<Value::Dict>() == nullptr || own == nullptr) return saved;

  std::map<std::string, const std::pair<Value, Value>*> by_text;
  bool has_numbers = false;
  for (const auto& entry : *own) {
    by_text[path_part(entry.first)] = &entry;
    has_numbers = has_numbers || entry.first.get_if<int64_t>() != nullptr;
  }
  Value::Dict result = saved.as<Value::Dict>();
  for (auto& [key, value] : result) {
    const std::string text = path_part(key);
    int64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (const auto match = by_text.find(text); match != by_text.end()) {
      key = match->second->first;
      value = with_dcp_keys_undone(value, match->second->second);
    } else if (has_numbers && error == std::errc() && end == text.data() + text.size()) {
      key = number;
    }
  }
  if (!is_mapping) return result;
  Value::Tagged mapping = *tagged;
  mapping.items[0] = std::move(result);
  return mapping;
}

Value with_optimizer_nested(const Value& saved, const OptimizerTree& live,
                            const RenameKey& rename) {
  const auto* flat = saved.get_if<Value::Dict>();
  if (flat == nullptr || flat->empty()) return saved;
  std::map<std::string, Value::Dict> moments;
  std::map<std::string, Value::Dict> options;
  for (const auto& [key, value] : *flat) {
    const std::string text = path_part(key);
    const size_t first = text.find('.');
    const size_t last = text.rfind('.');
    const bool is_state = text.starts_with("state.");
    if (first == last || (!is_state && !text.starts_with("param_groups."))) return saved;
    (is_state ? moments : options)[text.substr(first + 1, last - first - 1)].emplace_back(
        text.substr(last + 1), value);
  }

  // Every parameter has a copy of its group's options, and only `live` knows which share a group.
  std::map<std::string, int64_t> group_of;
  for (const OptimizerTree::Parameter& each : live.parameters)
    group_of[OptimizerTree::state_dict_name(each.name.substr(each.name.find('.') + 1))] =
        each.group;
  std::map<int64_t, Value::List> members;
  for (const auto& [parameter, own] : options)
    members[group_of[rename ? rename(parameter).value_or("") : parameter]].emplace_back(parameter);
  Value::List groups;
  for (const auto& [index, names] : members) {
    Value::Dict group = options.at(names.front().as<std::string>());
    group.emplace_back("params", names);
    groups.emplace_back(std::move(group));
  }
  return Value::Dict{{"state", Value::Dict(moments.begin(), moments.end())},
                     {"param_groups", groups}};
}

}  // namespace dlrt
