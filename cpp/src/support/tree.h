#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dlrt/value.h"

namespace dlrt {

/// How deep a stored tree may nest.
constexpr int max_tree_depth = 64;

/// A dict's key as one part of a path such as `optimizer/state/fc.weight/exp_avg`.
std::string path_part(const Value& key);

/// Returns a replacement for the node at `path`, or nothing to keep it and look inside.
using Rewriter = std::function<std::optional<Value>(const std::string& path, const Value& node)>;

/// A copy of `tree`, whose own path is `root`, with the replacements that `rewriter` gives.
Value rewrite(const Value& tree, const std::string& root, const Rewriter& rewriter);

}  // namespace dlrt
