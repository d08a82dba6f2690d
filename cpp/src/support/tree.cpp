#include "support/tree.h"

#include <unordered_map>

#include "support/report.h"

namespace dlrt {
namespace {

class TreeWalk {
 public:
  TreeWalk(std::string root, const Rewriter& rewriter)
      : path_(std::move(root)), rewriter_(rewriter) {}

  Value visit(const Value& node, int depth) {
    if (depth > max_tree_depth) {
      fail<CheckpointError>("{} is nested more than {} levels deep. Flatten it.", path_,
                            max_tree_depth);
    }
    if (auto replacement = rewriter_(path_, node)) return *std::move(replacement);
    if (const auto* list = node.get_if<Value::List>()) return visit_items(*list, depth);
    if (const auto* tagged = node.get_if<Value::Tagged>()) {
      // A wrapper around one value, such as an OrderedDict, adds nothing to the path.
      if (tagged->items.size() == 1) {
        return Value::Tagged{tagged->tag, Value::List{visit(tagged->items[0], depth + 1)}};
      }
      return Value::Tagged{tagged->tag, visit_items(tagged->items, depth)};
    }
    if (const auto* dict = node.get_if<Value::Dict>()) {
      Value::Dict result;
      result.reserve(dict->size());
      for (const auto& [key, value] : *dict) {
        Value new_key = key.get_if<std::string>() ? key : visit_child("key", key, depth);
        result.emplace_back(std::move(new_key), visit_child(path_part(key), value, depth));
      }
      return result;
    }
    return node;
  }

 private:
  Value visit_child(const std::string& part, const Value& child, int depth) {
    const size_t length = path_.size();
    path_.append("/").append(part);
    Value result = visit(child, depth + 1);
    path_.resize(length);
    return result;
  }

  Value::List visit_items(const Value::List& items, int depth) {
    Value::List result;
    result.reserve(items.size());
    for (const Value& item : items) {
      result.push_back(visit_child(std::to_string(result.size()), item, depth));
    }
    return result;
  }

  std::string path_;
  const Rewriter& rewriter_;
};

}  // namespace

const Value::Dict* dict_in(const Value& value) {
  const auto* tagged = value.get_if<Value::Tagged>();
  const bool is_ordered = tagged != nullptr && tagged->tag == "OrderedDict";
  return (is_ordered ? tagged->items.at(0) : value).get_if<Value::Dict>();
}

const Value::Dict& entries_of(const Value& value) {
  const Value::Dict* dict = dict_in(value);
  return dict != nullptr ? *dict : value.as<Value::Dict>();
}

std::string without_wrappers(const std::string& key,
                             const std::function<bool(const std::string&)>& is_known) {
  if (is_known(key)) return key;
  constexpr std::string_view compiled = "_orig_mod.";
  constexpr std::string_view parallel = "module.";
  std::string bare = key;
  for (size_t at = 0; (at = bare.find(compiled)) != std::string::npos;)
    bare.erase(at, compiled.size());
  while (!is_known(bare) && bare.starts_with(parallel)) bare.erase(0, parallel.size());
  return is_known(bare) ? bare : key;
}

double number_in(const Value& value) {
  if (const auto* integer = value.get_if<int64_t>()) return static_cast<double>(*integer);
  if (const auto* tensor = value.get_if<at::Tensor>()) return tensor->item<double>();
  return value.as<double>();
}

NamedTensors named_among(const NamedTensors& known, std::vector<at::Tensor> tensors) {
  std::unordered_map<const c10::TensorImpl*, std::string> names;
  for (const auto& [name, tensor] : known) names.emplace(tensor.unsafeGetTensorImpl(), name);
  NamedTensors named;
  for (at::Tensor& tensor : tensors) {
    auto name = names.extract(tensor.unsafeGetTensorImpl());
    named.emplace_back(name ? std::move(name.mapped()) : fmt::format("#{}", named.size()),
                       std::move(tensor));
  }
  return named;
}

std::string path_part(const Value& key) {
  if (const auto* text = key.get_if<std::string>()) return *text;
  const auto* tagged = key.get_if<Value::Tagged>();
  if (tagged == nullptr) return key.describe();
  std::vector<std::string> parts;
  parts.reserve(tagged->items.size());
  for (const Value& item : tagged->items) parts.push_back(path_part(item));
  return fmt::format("({})", fmt::join(parts, ", "));
}

Value rewrite(const Value& tree, const std::string& root, const Rewriter& rewriter) {
  return TreeWalk(root, rewriter).visit(tree, 0);
}

}  // namespace dlrt
