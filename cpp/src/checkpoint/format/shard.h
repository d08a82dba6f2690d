#pragma once

#include <optional>
#include <vector>

#include "dlrt/value.h"

// How a live tree says that the ranks hold different pieces of it. No such tag is ever stored.
namespace dlrt {

/// `Tagged{private_tag, {tree}}`: a part of an object's tree that is each rank's own.
constexpr const char* private_tag = "dlrt.private";

/// This rank's box of a larger tensor, as in a DTensor.
/// In a tree: `Tagged{"dlrt.shard", {local, shape, offset, replica, replicas, spec}}`.
struct Shard {
  at::Tensor local;
  std::vector<int64_t> shape;  ///< Of the whole.
  std::vector<int64_t> offset;
  int64_t replica = 0;  ///< Which of the ranks that hold the same box this is.
  int64_t replicas = 1;
  Value spec;  ///< What its owner needs to make another like it.

  static std::optional<Shard> in(const Value& node) {
    const auto* tagged = node.get_if<Value::Tagged>();
    if (tagged == nullptr || tagged->tag != tag) return std::nullopt;
    const Value::List& items = tagged->items;
    return Shard{items.at(0).as<at::Tensor>(), sizes(items.at(1)),        sizes(items.at(2)),
                 items.at(3).as<int64_t>(),    items.at(4).as<int64_t>(), items.at(5)};
  }

  Value holding(const at::Tensor& tensor) const {
    return Value::Tagged{tag, {tensor, list(shape), list(offset), replica, replicas, spec}};
  }

  static std::vector<int64_t> sizes(const Value& list) {
    std::vector<int64_t> numbers;
    for (const Value& number : list.as<Value::List>()) numbers.push_back(number.as<int64_t>());
    return numbers;
  }
  static Value list(const std::vector<int64_t>& sizes) {
    return Value::List(sizes.begin(), sizes.end());
  }

 private:
  static constexpr const char* tag = "dlrt.shard";
};

}  // namespace dlrt
