#pragma once

#include <functional>
#include <optional>

#include "dlrt/value.h"

namespace dlrt {

/// An optimizer's state as docs/format.md specifies it: by the parameters' names, where torch's
/// `state_dict` has their positions. This is the one place that knows the tree's keys.
struct OptimizerTree {
  struct Parameter {
    std::string name;
    int64_t group = 0;
    std::vector<int64_t> shape;
  };

  /// For code that walks a tree by its paths.
  static constexpr std::string_view groups_key = "param_groups";
  static constexpr std::string_view state_path = "/state/";
  static constexpr std::string_view held_path = "/held/";

  /// Throws `Error` for another kind of tree.
  static OptimizerTree from(const Value& tree);
  static bool matches(const Value& tree);
  Value to_value() const;

  /// Whether it is what torch's `state_dict` or DCP's `get_optimizer_state_dict` returns.
  static bool is_torch_form(const Value& tree);
  /// Whether that form says which parameter is which, and does not only number them.
  static bool has_names(const Value& torch_form);
  /// Gives a key of the model the name that it has now, or nothing to leave it out.
  using Rename = std::function<std::optional<std::string>(const std::string&)>;
  /// The class, and any names that the form lacks, are those of the `live` optimizer. Throws
  /// `Error` if numbers cannot be matched with its parameters.
  static OptimizerTree from_torch_form(const Value& tree, const OptimizerTree& live,
                                       const Rename& rename = {});
  Value to_torch_form() const;

  /// A parameter's name as its model's `state_dict` has it, which leaves out the wrapper that
  /// activation checkpointing adds.
  static std::string state_dict_name(std::string name);
  /// Takes the names of `live` where they differ only in that wrapper.
  void adopt_names(const OptimizerTree& live);

  std::string class_name;
  std::vector<Parameter> parameters;
  Value::List param_groups;  ///< Each group's options.
  Value::Dict state;         ///< By parameter.
  Value::Dict shared;        ///< What some optimizers keep in `state` under keys of their own.
  Value::Dict extra;         ///< The other entries of their `state_dict`.
  Value::Dict others;        ///< Any further keys that a C++ `Stateful` has put in the tree.

  // These two are never stored.

  /// Under ZeRO, `state` is only this rank's part.
  bool is_partitioned = false;
  /// In an outline: the parameters whose state this rank needs, each with its shard or with none.
  std::optional<Value::Dict> held;
};

}  // namespace dlrt
