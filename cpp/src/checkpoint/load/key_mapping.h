#pragma once

#include <map>

#include "dlrt/checkpoint.h"

namespace dlrt {

/// Applies a user's `RenameKey` to a saved state. Two keys that get one name are an error.
class KeyMapping {
 public:
  /// With a null `rename`, it changes nothing.
  KeyMapping(const State& objects, const RenameKey& rename) : objects_(objects), rename_(rename) {}

  /// A dict by the entries' names. A function that is meant for a model's keys may mangle those
  /// too, so an entry that the state has keeps its name unless it is given another entry's, or
  /// loses its own to another.
  Value with_entry_names(const Value& entries);
  /// The tree of one object: a model's keys, or the names of an optimizer's parameters.
  Value with_keys(const Stateful& object, const Value& tree) const;

  const Stateful* object_named(const std::string& name) const;  ///< Or null.

 private:
  const State& objects_;
  const RenameKey& rename_;
  std::map<std::string, std::optional<std::string>> entry_names_;  ///< Those decided so far.
};

}  // namespace dlrt
