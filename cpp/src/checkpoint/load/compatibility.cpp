#include "checkpoint/load/compatibility.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/state/tree_edit.h"
#include "support/optimizer_tree.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

using ByName = std::unordered_map<std::string_view, const Value*>;

ByName by_name(const Value& dict) {
  ByName index;
  for (const auto& [key, value] : dict.as<Value::Dict>()) index[key.as<std::string>()] = &value;
  return index;
}

std::string differs(std::string_view name, std::string_view saved, std::string_view live,
                    std::string_view owner) {
  return fmt::format("{} is {} in the checkpoint and {} in the {}.", name, saved, live, owner);
}

/// Calls `visit` with each name of either dict, and with null for the side that lacks it.
void match_names(const Value& live, const Value& saved,
                 const std::function<void(const std::string&, const Value*, const Value*)>& visit) {
  ByName unmatched = by_name(saved);
  for (const auto& [key, value] : live.as<Value::Dict>()) {
    const auto match = unmatched.extract(key.as<std::string>());
    visit(key.as<std::string>(), &value, match ? match.mapped() : nullptr);
  }
  for (const auto& [key, value] : saved.as<Value::Dict>()) {
    if (const auto& name = key.as<std::string>(); unmatched.contains(name))
      visit(name, nullptr, &value);
  }
}

std::string is_only_in(std::string_view name, bool is_live, std::string_view owner) {
  return is_live ? fmt::format("{} is in the {} but not the checkpoint.", name, owner)
                 : fmt::format("{} is in the checkpoint but not the {}.", name, owner);
}

/// A tensor's shape; or for another kind of tensor, that kind and its shape. Empty for other
/// values.
std::string describe_form(const Value& value) {
  if (const auto* tensor = value.get_if<at::Tensor>())
    return fmt::format("[{}]", fmt::join(tensor->sizes(), ", "));
  if (tag_of(value) == "lazy") return "lazy";
  if (tag_of(value) != "subclass") return "";
  const Value::List& items = value.as<Value::Tagged>().items;
  const auto& name = items.at(0).as<std::string>();
  std::vector<std::string> parts;
  for (const auto& [key, inner] : items.at(1).as<Value::Dict>())
    parts.push_back(path_part(key) + " " + describe_form(inner));
  return fmt::format("{}({})", name.substr(name.find(':') + 1), fmt::join(parts, ", "));
}

/// Nothing if the one can be copied into the other.
std::optional<std::string> form_differs(std::string_view name, const Value& live,
                                        const Value& saved, std::string_view owner) {
  const auto* tensor = live.get_if<at::Tensor>();
  if (tensor && saved.get_if<at::Tensor>() && tensor->sizes() == saved.as<at::Tensor>().sizes())
    return std::nullopt;
  const std::string here = describe_form(live);
  const std::string there = describe_form(saved);
  if (here.empty() || here == there) return std::nullopt;
  return differs(name, there.empty() ? saved.describe() : there, here, owner);
}

void compare_types(std::string_view name, const Value& live, const Value& saved,
                   std::string_view owner, Compatibility& compatibility) {
  const auto* own = live.get_if<at::Tensor>();
  if (own == nullptr || own->dtype() == saved.as<at::Tensor>().dtype()) return;
  const StoredType* type = stored_type(own->scalar_type());
  compatibility.problems.push_back(differs(name,
                                           stored_type(saved.as<at::Tensor>().scalar_type())->name,
                                           type != nullptr ? type->name : "another type", owner));
}

/// A message shows only the first few problems, so those get a count and examples from both sides.
void summarize(Compatibility& compatibility, size_t tensors) {
  constexpr std::ptrdiff_t examples = 3;
  std::vector<std::string>& problems = compatibility.problems;
  if (std::ssize(problems) <= 2 * examples + 2) return;
  std::stable_partition(problems.begin() + examples, problems.end(), [](const std::string& each) {
    return each.ends_with(is_only_in("", false, "model"));
  });
  problems.insert(problems.begin(), fmt::format("{} of the model's {} tensors match.",
                                                compatibility.matches, tensors));
}

Compatibility check_model(const Stateful& model, const Value& live, const Value& saved) {
  Compatibility compatibility{.problems = model.mismatches(saved)};
  if (!compatibility.problems.empty()) return compatibility;
  std::optional<std::vector<std::string>> prefixes;
  Value::Dict state;
  Value::Dict proposal;
  match_names(live, saved, [&](const std::string& name, const Value* own, const Value* stored) {
    // A layer that had never been used has nothing to restore.
    if (own != nullptr && stored != nullptr && tag_of(*stored) == "lazy") stored = own;
    const std::optional<std::string> difference = own != nullptr && stored != nullptr
                                                      ? form_differs(name, *own, *stored, "model")
                                                      : is_only_in(name, own != nullptr, "model");
    if (!difference) {
      ++compatibility.matches;
      compare_types(name, *own, *stored, "model", compatibility);
      proposal.push_back(state.emplace_back(name, *stored));
      return;
    }
    if (!prefixes) prefixes = model.self_loading_prefixes();
    const bool may_load =
        std::ranges::any_of(*prefixes, [&](const auto& each) { return name.starts_with(each); });
    (may_load ? compatibility.doubts : compatibility.problems).push_back(*difference);
    if (own != nullptr) state.emplace_back(name, *own);
    if (const Value* offered = may_load ? stored : own) proposal.emplace_back(name, *offered);
  });
  summarize(compatibility, live.as<Value::Dict>().size());
  compatibility.state = std::move(state);
  if (!compatibility.doubts.empty()) compatibility.proposal = std::move(proposal);
  return compatibility;
}

/// Each parameter's shape and group in words, by its name.
Value describe_parameters(const OptimizerTree& tree) {
  Value::Dict described;
  for (const auto& [name, group, shape] : tree.parameters)
    described.emplace_back(name, fmt::format("[{}] of group {}", fmt::join(shape, ", "), group));
  return described;
}

Compatibility check_optimizer(const OptimizerTree& live, OptimizerTree saved) {
  saved.adopt_names(live);
  Compatibility compatibility;
  const auto kind = [](const OptimizerTree& tree) {
    return fmt::format("{} with {} parameter group(s)", tree.class_name, tree.param_groups.size());
  };
  if (kind(live) != kind(saved)) {
    compatibility.problems.push_back(differs("It", kind(saved), kind(live), "program"));
    if (live.class_name != saved.class_name) return compatibility;
  }

  std::unordered_set<std::string> fitting;
  const auto compare = [&](const std::string& name, const Value* own, const Value* stored) {
    if (own == nullptr || stored == nullptr)
      return compatibility.problems.push_back(is_only_in(name, own != nullptr, "optimizer"));
    const auto& here = own->as<std::string>();
    if (const auto& there = stored->as<std::string>(); here != there) {
      compatibility.problems.push_back(differs(name, there, here, "optimizer"));
    } else {
      fitting.insert(name);
    }
  };
  match_names(describe_parameters(live), describe_parameters(saved), compare);

  if (live.held) {  // The rest of the state is other ranks'.
    const Value held = *live.held;
    const ByName own = by_name(held);
    std::erase_if(fitting, [&](const std::string& name) { return !own.contains(name); });
  }
  std::erase_if(saved.state, [&](const std::pair<Value, Value>& entry) {
    return !fitting.contains(entry.first.as<std::string>());
  });
  Value::List groups = live.param_groups;
  std::copy_n(saved.param_groups.begin(), std::min(saved.param_groups.size(), groups.size()),
              groups.begin());
  saved.param_groups = std::move(groups);
  compatibility.state = saved.to_value();
  return compatibility;
}

Compatibility check_by_role(const Stateful& object, const Value& live, const Value& saved) {
  if (object.role() == Stateful::Role::Model) return check_model(object, live, saved);
  Compatibility compatibility{.problems = object.mismatches(saved)};
  if (!compatibility.problems.empty()) return compatibility;
  if (object.role() == Stateful::Role::Optimizer) {
    if (!OptimizerTree::matches(saved))
      fail("it is {}, and not an optimizer's state", saved.describe());
    return check_optimizer(OptimizerTree::from(live), OptimizerTree::from(saved));
  }
  if (live.get_if<at::Tensor>() != nullptr && describe_form(saved).empty())
    fail("the checkpoint has {}, but the state has a tensor", saved.describe());
  if (const auto difference = form_differs("It", live, saved, "program")) {
    compatibility.problems.push_back(*difference);
    return compatibility;
  }
  if (live.get_if<Value::Dict>() != nullptr) {
    saved.as<Value::Dict>();
  } else {
    compare_types("It", live, saved, "program", compatibility);
  }
  compatibility.state = saved;
  return compatibility;
}

}  // namespace

Compatibility check_compatibility(const Stateful& object, const Value& live, const Value& saved) {
  try {
    if (object.role() == Stateful::Role::Optimizer && OptimizerTree::is_torch_form(saved))
      return check_by_role(
          object, live,
          OptimizerTree::from_torch_form(saved, OptimizerTree::from(live)).to_value());
    return check_by_role(object, live, saved);
  } catch (const Error& error) {
    const std::string_view said = error.what();
    return {.problems = {fmt::format("It was saved from another kind of object: {:.200}.",
                                     said.substr(0, said.find_last_not_of('.') + 1))}};
  }
}

}  // namespace dlrt
