#include "checkpoint/layout.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "checkpoint/dtypes.h"
#include "checkpoint/tensor_bytes.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

void check_storable(const std::string& path, const at::Tensor& tensor) {
  const auto refuse = [&](std::string_view why) {
    fail<CheckpointError>("cannot save {}: {}", path, why);
  };
  if (!tensor.defined() || tensor.is_meta()) refuse("it has no data. Materialise it first.");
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

bool is_alias(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.device() == b.device() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

/// Lower case only, so that no two names meet on a disk that ignores case.
bool makes_a_file_name(const std::string& name) {
  return name.size() <= 64 && name != "state" &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
}

class Planner {
 public:
  static constexpr size_t common_file = 0;

  Planner() { add_file({.name = "state.safetensors"}); }

  size_t add_file(FilePlan file) {
    layout_.files.push_back(std::move(file));
    return layout_.files.size() - 1;
  }

  size_t add_file_for(const std::string& object, FilePlan file) {
    const bool own_name = makes_a_file_name(object);
    file.name =
        (own_name ? object : fmt::format("state-{}", layout_.files.size())) + ".safetensors";
    return add_file(std::move(file));
  }

  /// Returns the tree with references in place of its tensors. Those whose paths start with the
  /// prefix of `file` go there, and the rest into the common file.
  Value place(const Value& tree, const std::string& root, size_t file) {
    return rewrite(tree, root, [&](const std::string& path, const Value& node) {
      std::optional<Value> reference;
      if (const auto* tensor = node.get_if<at::Tensor>()) {
        const bool belongs = path.starts_with(layout_.files[file].prefix);
        const size_t index = add_tensor(path, *tensor, belongs ? file : common_file);
        reference = Value::Tagged{tensor_tag, Value::List{index}};
      } else if (const auto* tagged = node.get_if<Value::Tagged>()) {
        if (tagged->tag == tensor_tag || tagged->tag == "dict" || tagged->tag == "float") {
          fail<CheckpointError>("cannot save {}: the tag \"{}\" is reserved.", path, tagged->tag);
        }
      }
      return reference;
    });
  }

  Layout finish(Value state, Value ranks) {
    std::erase_if(layout_.files, [](const FilePlan& file) { return file.extents.empty(); });
    for (FilePlan& file : layout_.files) {
      // safetensors allows no padding, so wider types go first to keep every element aligned.
      std::ranges::stable_sort(file.extents, std::greater{}, [&](const Extent& extent) {
        return layout_.sources[extent.item].itemsize();
      });
      for (Extent& extent : file.extents) {
        extent.begin = file.data_bytes;
        file.data_bytes += extent.bytes;
      }
    }
    std::ranges::stable_sort(layout_.files, {}, &FilePlan::deferred);
    layout_.manifest.state = std::move(state);
    layout_.manifest.ranks = std::move(ranks);
    return std::move(layout_);
  }

 private:
  size_t add_tensor(const std::string& path, const at::Tensor& tensor, size_t file) {
    check_storable(path, tensor);
    const size_t index = layout_.sources.size();
    if (tensor.numel() > 0) {
      const auto [first, last] = by_address_.equal_range(tensor.const_data_ptr());
      for (auto seen = first; seen != last; ++seen) {
        if (is_alias(layout_.sources[seen->second], tensor)) return seen->second;
      }
      by_address_.emplace(tensor.const_data_ptr(), index);
    }
    // An inference tensor has no version counter to show that it changed.
    if (tensor.is_inference()) layout_.files[file].deferred = false;
    layout_.files[file].extents.push_back({.bytes = tensor.nbytes(), .item = index});
    layout_.sources.push_back(tensor);
    layout_.manifest.tensors.push_back({.name = path,
                                        .dtype = tensor.scalar_type(),
                                        .shape = tensor.sizes().vec(),
                                        .dim_order = dim_order_of(tensor),
                                        .device = DeviceTypeName(tensor.device().type(), true)});
    return index;
  }

  Layout layout_;
  std::unordered_multimap<const void*, size_t> by_address_;
};

}  // namespace

Layout lay_out(const State& state, const Value& random, Overlap overlap) {
  using Role = Stateful::Role;
  // A tied tensor is stored where it is first met. Models go first, to keep their files whole,
  // and optimizers last, so that nothing else depends on a deferred copy.
  std::vector<size_t> order(state.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) {
    const Role role = state[index].second->role();
    return std::pair(role == Role::Optimizer, role != Role::Model);
  });

  Planner planner;
  Value::Dict trees(state.size());
  for (const size_t index : order) {
    const auto& [name, object] = state[index];
    size_t file = Planner::common_file;
    if (object->role() == Role::Model) {
      file = planner.add_file_for(name, {.prefix = name + "/", .is_model = true});
    } else if (object->role() == Role::Optimizer) {
      const bool deferred = overlap == Overlap::Optimizer && object->fenced();
      file = planner.add_file_for(name, {.prefix = name + "/state/", .deferred = deferred});
    }
    trees[index] = {name, planner.place(object->state_dict(), name, file)};
  }
  const size_t own_file = planner.add_file({.name = "rank-0.safetensors"});
  Value own = Value::Dict{{"random", planner.place(random, "random", own_file)}};
  return planner.finish(std::move(trees), Value::List{std::move(own)});
}

}  // namespace dlrt
