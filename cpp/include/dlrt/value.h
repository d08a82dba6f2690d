#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "dlrt/error.h"

namespace dlrt {

/// A tree of tensors and plain values: what a `state_dict` is made of.
/// Copying one shares its tensors.
class Value {
 public:
  using None = std::monostate;
  using List = std::vector<Value>;
  using Dict = std::vector<std::pair<Value, Value>>;  ///< In insertion order; any key type.

  /// A type that C++ stores without understanding it, such as Python's tuple.
  struct Tagged {
    std::string tag;  ///< The name of the type.
    List items;       ///< Its content.
  };

  Value() = default;
  Value(bool value) : data_(value) {}
  Value(std::integral auto value) : data_(static_cast<int64_t>(value)) {}
  Value(double value) : data_(value) {}
  Value(const char* value) : data_(std::string(value)) {}
  Value(std::string value) : data_(std::move(value)) {}  ///< Must be UTF-8.
  Value(at::Tensor value) : data_(std::move(value)) {}
  Value(List value) : data_(std::move(value)) {}
  Value(Dict value) : data_(std::move(value)) {}
  Value(Tagged value) : data_(std::move(value)) {}

  /// The content if it is a `T`, else null.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }

  /// The content. Throws `Error` if it is not a `T`.
  template <class T>
  const T& as() const {
    if (const T* content = get_if<T>()) return *content;
    throw Error("unexpected type in the state: found " + describe() +
                ". Check that it was saved by the same kind of object.");
  }

  /// Whether it holds nothing, like Python's `None`.
  bool is_none() const { return get_if<None>() != nullptr; }

  /// A dict's entry for `key`, found by a linear search, or null if there is none.
  const Value* find(std::string_view key) const;
  /// The same, but throws `Error` if there is none.
  const Value& at(std::string_view key) const;

  /// A few words for a message: a plain value itself, or the type and size of anything else.
  std::string describe() const;

 private:
  std::variant<None, bool, int64_t, double, std::string, at::Tensor, List, Dict, Tagged> data_;
};

/// Compares `a` and `b` bit for bit, and returns one line for each place where they differ. The
/// order of a dict does not count.
std::vector<std::string> differences(const Value& a, const Value& b);

}  // namespace dlrt
