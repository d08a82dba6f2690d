#include "checkpoint/state/validation.h"

#include <set>

#include "checkpoint/format/shard.h"
#include "checkpoint/format/storable.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {

void validate_state(const State& state) {
  std::set<std::string_view> names;
  for (const auto& [name, object] : state) {
    require(!name.empty() && object != nullptr, "each entry of state needs a name and an object");
    require(names.insert(name).second,
            "the state has two entries named \"{}\". Give each entry a unique name.", name);
  }
}

void require_restorable(const State& state) {
  const auto check = [](const std::string& path, const Value& node) -> std::optional<Value> {
    if (const auto* tensor = node.get_if<at::Tensor>()) check_storable(path, *tensor);
    return Shard::in(node) ? std::optional(Value()) : std::nullopt;
  };
  // By their outlines, which an object gives even when it would refuse a save.
  for (const auto& [name, object] : state) {
    rewrite(object->outline(), name, check);
    object->check_restorable();
  }
}

}  // namespace dlrt
