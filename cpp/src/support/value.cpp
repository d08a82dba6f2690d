#include "dlrt/value.h"

#include <bit>
#include <cstring>
#include <map>

#include "support/report.h"
#include "support/tree.h"

namespace dlrt {

const Value* Value::find(std::string_view key) const {
  for (const auto& [name, value] : as<Dict>()) {
    const auto* text = name.get_if<std::string>();
    if (text != nullptr && *text == key) return &value;
  }
  return nullptr;
}

const Value& Value::at(std::string_view key) const {
  const Value* value = find(key);
  if (value == nullptr) fail("the state has no entry \"{}\"", key);
  return *value;
}

std::string Value::describe() const {
  if (const auto* flag = get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* integer = get_if<int64_t>()) return std::to_string(*integer);
  if (const auto* real = get_if<double>()) return fmt::format("{:#}", *real);
  if (const auto* text = get_if<std::string>()) return fmt::format("\"{}\"", *text);
  if (const auto* tensor = get_if<at::Tensor>()) {
    return fmt::format("a {} tensor [{}]", c10::toString(tensor->scalar_type()),
                       fmt::join(tensor->sizes(), ", "));
  }
  if (const auto* list = get_if<List>()) return fmt::format("a list of {}", list->size());
  if (const auto* dict = get_if<Dict>()) return fmt::format("a dict of {}", dict->size());
  if (const auto* tagged = get_if<Tagged>()) {
    return fmt::format("a {} of {}", tagged->tag, tagged->items.size());
  }
  return "None";
}

namespace {

class Comparison {
 public:
  std::vector<std::string> lines;

  /// Equal descriptions mean the same type and the same size.
  void compare(const std::string& path, const Value& a, const Value& b) {
    const auto* real = a.get_if<double>();
    const auto* dict = a.get_if<Value::Dict>();
    if (dict != nullptr && b.get_if<Value::Dict>() != nullptr) {
      compare_entries(path, *dict, b.as<Value::Dict>());
    } else if (a.describe() != b.describe() ||
               (real &&
                std::bit_cast<uint64_t>(*real) != std::bit_cast<uint64_t>(b.as<double>()))) {
      lines.push_back(fmt::format("{}: {} vs. {}", path, a.describe(), b.describe()));
    } else if (const auto* tensor = a.get_if<at::Tensor>()) {
      compare_tensors(path, *tensor, b.as<at::Tensor>());
    } else if (const auto* list = a.get_if<Value::List>()) {
      compare_items(path, *list, b.as<Value::List>());
    } else if (const auto* tagged = a.get_if<Value::Tagged>()) {
      const Value::List& others = b.as<Value::Tagged>().items;
      if (others.size() == 1) {
        compare(path, tagged->items[0], others[0]);
      } else {
        compare_items(path, tagged->items, others);
      }
    }
  }

 private:
  static std::string below(const std::string& path, const std::string& part) {
    return path.empty() ? part : path + "/" + part;
  }

  void compare_items(const std::string& path, const Value::List& a, const Value::List& b) {
    for (size_t i = 0; i < a.size(); ++i) compare(below(path, std::to_string(i)), a[i], b[i]);
  }

  void compare_entries(const std::string& path, const Value::Dict& a, const Value::Dict& b) {
    const auto identity = [](const Value& key) { return key.describe() + path_part(key); };
    std::multimap<std::string, const Value::Dict::value_type*> others;
    for (const auto& entry : b) others.emplace(identity(entry.first), &entry);
    for (const auto& [key, value] : a) {
      const auto other = others.lower_bound(identity(key));
      if (other == others.end() || other->first != identity(key)) {
        lines.push_back(below(path, path_part(key)) + ": in one state only");
      } else {
        compare(below(path, path_part(key)), value, other->second->second);
        others.erase(other);
      }
    }
    for (const auto& [name, entry] : others) {
      lines.push_back(below(path, path_part(entry->first)) + ": in one state only");
    }
  }

  void compare_tensors(const std::string& path, const at::Tensor& a, const at::Tensor& b) {
    const auto dense = [](const at::Tensor& tensor) {
      return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    };
    const at::Tensor left = dense(a);
    const at::Tensor right = dense(b);
    const auto* x = static_cast<const char*>(left.const_data_ptr());
    const auto* y = static_cast<const char*>(right.const_data_ptr());
    if (left.numel() == 0 || std::memcmp(x, y, left.nbytes()) == 0) return;
    int64_t unequal = 0;
    for (size_t at = 0; at < left.nbytes(); at += left.itemsize()) {
      unequal += std::memcmp(x + at, y + at, left.itemsize()) != 0 ? 1 : 0;
    }
    lines.push_back(fmt::format("{}: {} of {} elements differ", path, unequal, left.numel()));
  }
};

}  // namespace

std::vector<std::string> differences(const Value& a, const Value& b) {
  Comparison comparison;
  comparison.compare("", a, b);
  return std::move(comparison.lines);
}

}  // namespace dlrt
