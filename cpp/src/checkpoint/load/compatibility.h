#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dlrt/stateful.h"

namespace dlrt {

/// How a saved state fits a live object.
struct Compatibility {
  std::vector<std::string> problems;
  /// What can be loaded in spite of the problems, if anything can.
  std::optional<Value> state;
  /// Differences that a model's own code may accept, and the state to try on it if there are any.
  std::vector<std::string> doubts;
  std::optional<Value> proposal;
  size_t matches = 0;  ///< How many of a model's tensors the checkpoint has, in their shapes.
};

/// Compares by the object's role. `live` is its own state, which `Role::Other` does not need.
/// Looks at no tensor's data.
Compatibility check_compatibility(const Stateful& object, const Value& live, const Value& saved);

}  // namespace dlrt
