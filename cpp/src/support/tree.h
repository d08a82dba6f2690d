#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dlrt/stateful.h"

namespace dlrt {

/// How deep a stored tree may nest.
constexpr int max_tree_depth = 64;

/// `Tagged{spread_tag, {dict}}`: a dict of which each rank has some entries.
constexpr const char* spread_tag = "dlrt.spread";

/// The entries of a dict or of Python's OrderedDict. Null for any other value.
const Value::Dict* dict_in(const Value& value);
/// The same, but it throws `Error` for any other value.
const Value::Dict& entries_of(const Value& value);

/// A dict's key as one part of a path such as `optimizer/state/fc.weight/exp_avg`.
std::string path_part(const Value& key);

/// A model's key without the parts that DDP and torch.compile add, if that makes it known.
std::string without_wrappers(const std::string& key,
                             const std::function<bool(const std::string&)>& is_known);

/// A float, an int or a tensor of one element, any of which Python may have stored for a number.
double number_in(const Value& value);

/// `tensors` by their first names in `known`, and where they have none, as `#<position>`.
NamedTensors named_among(const NamedTensors& known, std::vector<at::Tensor> tensors);

/// Returns a replacement for the node at `path`, or nothing to keep it and look inside.
using Rewriter = std::function<std::optional<Value>(const std::string& path, const Value& node)>;

/// A copy of `tree`, whose own path is `root`, with the replacements that `rewriter` gives.
Value rewrite(const Value& tree, const std::string& root, const Rewriter& rewriter);

}  // namespace dlrt
