#include "support/optimizer_tree.h"

#include <algorithm>
#include <unordered_map>

#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Any of them shows the shape of a parameter, which torch's form does not record.
constexpr std::array full_size_moments{"exp_avg", "momentum_buffer", "square_avg", "sum"};
/// Optimizers that differ in having any of these options cannot be of one class.
constexpr std::array telling_options{"betas", "momentum", "alpha", "rho", "lr_decay"};

const Value* entry_of(const Value& tree, std::string_view key) {
  return tree.get_if<Value::Dict>() != nullptr ? tree.find(key) : nullptr;
}

std::optional<std::vector<int64_t>> shape_from_moments(const Value& moments) {
  for (const char* key : full_size_moments) {
    const Value* moment = entry_of(moments, key);
    if (moment != nullptr && moment->get_if<at::Tensor>() != nullptr)
      return moment->as<at::Tensor>().sizes().vec();
  }
  return std::nullopt;
}

}  // namespace

bool OptimizerTree::matches(const Value& tree) {
  return std::ranges::all_of(
      std::array{"class", "parameters", "param_groups", "state", "shared", "extra"},
      [&](const char* key) { return entry_of(tree, key) != nullptr; });
}

OptimizerTree OptimizerTree::from(const Value& tree) {
  OptimizerTree result{.class_name = tree.at("class").as<std::string>(),
                       .param_groups = tree.at("param_groups").as<Value::List>(),
                       .shared = tree.at("shared").as<Value::Dict>(),
                       .extra = tree.at("extra").as<Value::Dict>()};
  const auto* spread = tree.at("state").get_if<Value::Tagged>();
  result.is_partitioned = spread != nullptr;
  result.state = (spread != nullptr ? spread->items.at(0) : tree.at("state")).as<Value::Dict>();
  if (const Value* held = tree.find("held")) result.held = held->as<Value::Dict>();
  for (const auto& [name, place] : tree.at("parameters").as<Value::Dict>()) {
    const auto& numbers = place.as<Value::List>();
    if (numbers.empty()) fail("a parameter has no group");
    Parameter parameter{name.as<std::string>(), numbers.front().as<int64_t>()};
    for (const Value& size : std::span(numbers).subspan(1))
      parameter.shape.push_back(size.as<int64_t>());
    result.parameters.push_back(std::move(parameter));
  }
  return result;
}

Value OptimizerTree::to_value() const {
  Value::Dict places;
  for (const auto& [name, group, shape] : parameters) {
    Value::List place{group};
    place.insert(place.end(), shape.begin(), shape.end());
    places.emplace_back(name, std::move(place));
  }
  // Not all in the initializer list, which would copy each subtree once more.
  Value::Dict tree{{"class", class_name}};
  tree.emplace_back("parameters", std::move(places));
  tree.emplace_back("param_groups", param_groups);
  tree.emplace_back("state", is_partitioned
                                 ? Value(Value::Tagged{spread_tag, Value::List(1, state)})
                                 : Value(state));
  tree.emplace_back("shared", shared);
  tree.emplace_back("extra", extra);
  if (held) tree.emplace_back("held", *held);
  return tree;
}

bool OptimizerTree::is_torch_form(const Value& tree) {
  const Value* groups = entry_of(tree, "param_groups");
  if (groups == nullptr || groups->get_if<Value::List>() == nullptr || matches(tree)) return false;
  return std::ranges::all_of(groups->as<Value::List>(), [](const Value& group) {
    return entry_of(group, "params") != nullptr;
  });
}

OptimizerTree OptimizerTree::from_torch_form(const Value& tree, const OptimizerTree& live) {
  OptimizerTree result{.class_name = live.class_name};
  // DCP turns numbers into strings, and leaves out a dict that is empty.
  std::unordered_map<std::string, Value> moments;
  const Value* saved = tree.find("state");
  const Value::Dict entries = saved != nullptr ? entries_of(*saved) : Value::Dict();
  for (const auto& [key, value] : entries) moments[path_part(key)] = value;
  // DCP's names lack the name of the model.
  std::unordered_map<std::string, const Parameter*> by_key;
  for (const Parameter& each : live.parameters)
    by_key.emplace(each.name.substr(each.name.find('.') + 1), &each);

  for (const Value& group : tree.at("param_groups").as<Value::List>()) {
    const int64_t index = std::ssize(result.param_groups);
    for (const Value& id : group.at("params").as<Value::List>()) {
      const size_t position = result.parameters.size();
      const auto* key = id.get_if<std::string>();
      const Parameter* own = key != nullptr                      ? by_key[*key]
                             : position < live.parameters.size() ? &live.parameters[position]
                                                                 : nullptr;
      Parameter parameter =
          own != nullptr ? *own : Parameter{key != nullptr ? *key : fmt::format("#{}", position)};
      parameter.group = index;
      if (auto found = moments.extract(path_part(id))) {
        parameter.shape = shape_from_moments(found.mapped()).value_or(parameter.shape);
        result.state.emplace_back(parameter.name, std::move(found.mapped()));
      }
      result.parameters.push_back(std::move(parameter));
    }
    Value::Dict options = group.as<Value::Dict>();
    std::erase_if(options, [](const auto& each) {
      return path_part(each.first) == "params" || path_part(each.first) == "param_names";
    });
    result.param_groups.emplace_back(std::move(options));
    for (const char* option : telling_options) {
      if (!live.param_groups.empty() &&
          (group.find(option) == nullptr) != (live.param_groups[0].find(option) == nullptr))
        result.class_name = "another kind of optimizer";
    }
  }
  std::ranges::copy_if(entries, std::back_inserter(result.shared),
                       [&](const auto& each) { return moments.contains(path_part(each.first)); });
  std::ranges::copy_if(
      tree.as<Value::Dict>(), std::back_inserter(result.extra), [](const auto& each) {
        return path_part(each.first) != "state" && path_part(each.first) != groups_key;
      });
  return result;
}

Value OptimizerTree::to_torch_form() const {
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<Value::List> members(param_groups.size());
  for (const Parameter& each : parameters) {
    members.at(each.group).emplace_back(numbers.size());
    numbers.emplace(each.name, numbers.size());
  }
  Value::List groups;
  for (const Value& options : param_groups) {
    Value::Dict group = options.as<Value::Dict>();
    group.emplace_back("params", members[groups.size()]);
    groups.emplace_back(std::move(group));
  }
  Value::Dict moments;
  for (const auto& [name, value] : state)
    moments.emplace_back(numbers.at(name.as<std::string>()), value);
  moments.insert(moments.end(), shared.begin(), shared.end());
  Value::Dict tree = extra;
  tree.insert(tree.end(), {{"state", moments}, {"param_groups", groups}});
  return tree;
}

}  // namespace dlrt
