#include "checkpoint/load/selection.h"

#include <algorithm>

#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Empty for a leaf.
Value::Dict children_of(const Value& node) {
  if (const Value::Dict* dict = dict_in(node)) return *dict;
  const auto* tagged = node.get_if<Value::Tagged>();
  const Value::List* items =
      tagged != nullptr && tagged->tag == "tuple" ? &tagged->items : node.get_if<Value::List>();
  Value::Dict children;
  for (size_t i = 0; items != nullptr && i < items->size(); ++i)
    children.emplace_back(i, (*items)[i]);
  return children;
}

/// `node` is at `where`, which is empty or ends in a slash, and each of `paths` starts with that.
Value select_below(const Value& node, const std::string& where,
                   const std::vector<std::string>& paths, const std::string& subject) {
  const Value children = children_of(node);
  std::vector<std::string> unmatched = paths;
  Value::Dict chosen;
  for (const auto& [key, child] : children.as<Value::Dict>()) {
    const std::string own = where + path_part(key);
    const auto takes_all = [&](const std::string& path) {
      return own == path || (!where.empty() && own.starts_with(path + "."));
    };
    const auto goes_below = [&](const std::string& path) { return path.starts_with(own + "/"); };
    std::vector<std::string> below;
    std::ranges::copy_if(paths, std::back_inserter(below), goes_below);
    if (std::ranges::any_of(paths, takes_all)) {
      chosen.emplace_back(key, child);
    } else if (!below.empty()) {
      chosen.emplace_back(key, select_below(child, own + "/", below, subject));
    }
    std::erase_if(unmatched,
                  [&](const std::string& path) { return takes_all(path) || goes_below(path); });
  }
  if (unmatched.empty()) return chosen;
  fail<CheckpointError>("the checkpoint {} has no \"{}\". {} has {}.", subject, unmatched.front(),
                        where.empty() ? "It" : where.substr(0, where.size() - 1),
                        listed_keys(children));
}

}  // namespace

Value selected_parts(const Value& tree, const std::vector<std::string>& paths,
                     const std::string& subject) {
  return select_below(tree, "", paths, subject);
}

std::string listed_keys(const Value& dict) {
  constexpr size_t most = 12;
  const auto& entries = dict.as<Value::Dict>();
  if (entries.empty()) return "no keys";
  std::vector<std::string> keys;
  for (size_t i = 0; i < std::min(entries.size(), most); ++i)
    keys.push_back(path_part(entries[i].first));
  return fmt::format(
      "{}{}", fmt::join(keys, ", "),
      entries.size() > most ? fmt::format(" and {} more", entries.size() - most) : "");
}

}  // namespace dlrt
