#include "checkpoint/format/storable.h"

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/manifest.h"
#include "support/report.h"

namespace dlrt {

void check_storable(const std::string& path, const at::Tensor& tensor) {
  const auto refuse = [&](std::string_view why) {
    fail<CheckpointError>("cannot save {}: {}", path, why);
  };
  if (!tensor.defined() || tensor.is_meta())
    refuse("it has no data (it is undefined or on the meta device). Materialize it first.");
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || !tensor.has_storage() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    refuse("it is not an ordinary dense tensor. Convert it to one in state_dict().");
  }
  if (stored_type(tensor.scalar_type()) == nullptr) {
    refuse(fmt::format("{} tensors cannot be stored. Convert it to another type in state_dict().",
                       c10::toString(tensor.scalar_type())));
  }
  if (tensor.sizes().size() > max_dimensions) refuse("it has over 64 dimensions. Flatten it.");
}

void check_tag(const std::string& path, const Value& node) {
  const auto* tagged = node.get_if<Value::Tagged>();
  if (tagged == nullptr) return;
  if (const std::string& tag = tagged->tag;
      tag == tensor_tag || tag == own_tag || tag == "dict" || tag == "float") {
    fail<CheckpointError>("cannot save {}: the tag \"{}\" is reserved.", path, tag);
  }
}

}  // namespace dlrt
