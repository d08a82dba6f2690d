#include "support/optimizer_tree.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_map>

#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Any of them shows the shape of a parameter, which torch's form does not record.
constexpr std::array full_size_moments{"exp_avg", "momentum_buffer", "square_avg", "sum"};
/// Two optimizers are of different classes if only one of them has any of these options.
constexpr std::array class_specific_options{
    "betas", "amsgrad", "momentum_decay", "momentum", "nesterov", "alpha", "rho", "lr_decay"};
constexpr std::array own_keys{"class",  "parameters", "param_groups", "state",
                              "shared", "extra",      "held"};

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

Value::Dict without_keys(const Value& dict, std::span<const char* const> keys) {
  Value::Dict rest;
  std::ranges::copy_if(dict.as<Value::Dict>(), std::back_inserter(rest), [&](const auto& each) {
    return std::ranges::count(keys, path_part(each.first)) == 0;
  });
  return rest;
}

bool may_be_of_class(const OptimizerTree& saved, const OptimizerTree& live) {
  if (saved.param_groups.empty() || live.param_groups.empty()) return true;
  // Adamax and RAdam have the same options.
  if (!saved.state.empty() && (entry_of(saved.state[0].second, "exp_inf") != nullptr) !=
                                  live.class_name.ends_with("Adamax"))
    return false;
  return std::ranges::all_of(class_specific_options, [&](const char* option) {
    return (saved.param_groups[0].find(option) == nullptr) ==
           (live.param_groups[0].find(option) == nullptr);
  });
}

void require_same_group_sizes(const Value::List& groups, const OptimizerTree& live) {
  std::vector<size_t> saved;
  for (const Value& group : groups) saved.push_back(group.at("params").as<Value::List>().size());
  std::vector<size_t> own(live.param_groups.size());
  for (const OptimizerTree::Parameter& each : live.parameters) ++own.at(each.group);
  if (saved != own)
    fail("its groups have [{}] parameters, and this optimizer's have [{}]", fmt::join(saved, ", "),
         fmt::join(own, ", "));
}

/// A group's parameters by their keys in the model, or null if it only numbers them.
const Value::List* keys_in(const Value& group) {
  const Value* names = group.find("param_names");
  const auto& ids = (names != nullptr ? *names : group.at("params")).as<Value::List>();
  return std::ranges::all_of(ids,
                             [](const Value& id) { return id.get_if<std::string>() != nullptr; })
             ? &ids
             : nullptr;
}

}  // namespace

bool OptimizerTree::matches(const Value& tree) {
  return std::ranges::all_of(std::array{"class", "parameters", "param_groups", "state"},
                             [&](const char* key) { return entry_of(tree, key) != nullptr; });
}

OptimizerTree OptimizerTree::from(const Value& tree) {
  const auto optional_dict = [&](const char* key) {
    const Value* found = tree.find(key);
    return found != nullptr ? found->as<Value::Dict>() : Value::Dict();
  };
  OptimizerTree result{.class_name = tree.at("class").as<std::string>(),
                       .param_groups = tree.at("param_groups").as<Value::List>(),
                       .shared = optional_dict("shared"),
                       .extra = optional_dict("extra"),
                       .others = without_keys(tree, own_keys)};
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
  tree.insert(tree.end(), others.begin(), others.end());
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

std::string OptimizerTree::state_dict_name(std::string name) {
  constexpr std::string_view wrapper = "_checkpoint_wrapped_module.";
  for (size_t at = 0; (at = name.find(wrapper)) != std::string::npos;)
    name.erase(at, wrapper.size());
  return name;
}

void OptimizerTree::adopt_names(const OptimizerTree& live) {
  std::unordered_map<std::string, std::string> names;
  for (const Parameter& each : live.parameters) names[state_dict_name(each.name)] = each.name;
  const auto adopted = [&](const std::string& name) {
    const auto found = names.find(state_dict_name(name));
    return found != names.end() ? found->second : name;
  };
  for (Parameter& each : parameters) each.name = adopted(each.name);
  for (auto& [name, moments] : state) name = adopted(name.as<std::string>());
}

bool OptimizerTree::has_names(const Value& torch_form) {
  return std::ranges::all_of(torch_form.at("param_groups").as<Value::List>(),
                             [](const Value& group) { return keys_in(group) != nullptr; });
}

OptimizerTree OptimizerTree::from_torch_form(const Value& tree, const OptimizerTree& live,
                                             const Rename& rename) {
  const auto& groups = tree.at("param_groups").as<Value::List>();
  const bool is_named = has_names(tree);
  if (!is_named) require_same_group_sizes(groups, live);
  // DCP turns numbers into strings, and leaves out a dict that is empty.
  const Value* saved = tree.find("state");
  const Value::Dict entries = saved != nullptr ? entries_of(*saved) : Value::Dict();
  std::unordered_map<std::string, Value> moments;
  for (const auto& [id, value] : entries) moments[path_part(id)] = value;
  // Saved names lack the name of the model, which is all that two models' keys may differ in.
  std::map<std::string, std::deque<const Parameter*>> by_key;
  for (const Parameter& each : live.parameters)
    by_key[state_dict_name(each.name.substr(each.name.find('.') + 1))].push_back(&each);
  const auto parameter_named = [&](const std::string& saved_key) -> std::optional<Parameter> {
    const std::optional<std::string> key = rename ? rename(saved_key) : saved_key;
    if (!key) return std::nullopt;
    auto& candidates = by_key[without_wrappers(
        state_dict_name(*key), [&](const std::string& each) { return by_key.contains(each); })];
    if (candidates.empty()) return Parameter{*key};
    const Parameter* first = candidates.front();
    candidates.pop_front();
    return *first;
  };

  OptimizerTree result{.extra = without_keys(tree, std::array{"state", "param_groups"})};
  for (const Value& group : groups) {
    const auto& ids = group.at("params").as<Value::List>();
    for (size_t i = 0; i < ids.size(); ++i) {
      auto found = moments.extract(path_part(ids[i]));
      std::optional<Parameter> parameter =
          is_named ? parameter_named(keys_in(group)->at(i).as<std::string>())
                   : live.parameters.at(result.parameters.size());
      if (!parameter) continue;
      parameter->group = std::ssize(result.param_groups);
      if (found) {
        parameter->shape = shape_from_moments(found.mapped()).value_or(parameter->shape);
        result.state.emplace_back(parameter->name, std::move(found.mapped()));
      }
      result.parameters.push_back(*std::move(parameter));
    }
    result.param_groups.emplace_back(without_keys(group, std::array{"params", "param_names"}));
  }
  std::ranges::copy_if(entries, std::back_inserter(result.shared),
                       [&](const auto& each) { return moments.contains(path_part(each.first)); });
  result.class_name = may_be_of_class(result, live) ? live.class_name : "another kind of optimizer";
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
