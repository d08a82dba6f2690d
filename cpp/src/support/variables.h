#pragma once

#include <functional>
#include <optional>
#include <string>

namespace dlrt {

/// Gives an environment variable's value, or null.
using GetEnv = std::function<const char*(const char*)>;

/// A variable's value. An empty one counts as unset.
inline std::optional<std::string> variable(const GetEnv& get_env, const char* name) {
  const char* value = name != nullptr ? get_env(name) : nullptr;
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace dlrt
