#pragma once

#include <string>
#include <vector>

#include "dlrt/value.h"

namespace dlrt {

/// The parts of a saved tree that paths such as "model/head.weight" name, in their nesting. The
/// last part of a path may be a submodule, such as "head". A list on the way becomes a dict by
/// position. Throws for a path that names nothing; `subject` is the checkpoint's name.
Value selected_parts(const Value& tree, const std::vector<std::string>& paths,
                     const std::string& subject);

/// The first few keys of a dict, for a message.
std::string listed_keys(const Value& dict);

}  // namespace dlrt
