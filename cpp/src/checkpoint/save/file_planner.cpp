#include "checkpoint/save/file_planner.h"

#include <algorithm>

#include "checkpoint/format/file_names.h"
#include "checkpoint/format/shard.h"
#include "checkpoint/format/storable.h"
#include "checkpoint/format/tensor_bytes.h"
#include "support/optimizer_tree.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

constexpr size_t common_file = 0;
/// A file costs a slab of staging memory, a descriptor and a sync. So past this many, small ones
/// are merged.
constexpr size_t most_small_files = 16;
constexpr size_t small_file_bytes = size_t{4} << 20;

bool is_alias(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.device() == b.device() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

/// Lower case only, so that no two names meet on a disk that ignores case.
bool makes_a_file_name(const std::string& name) {
  return name.size() <= 64 && name != "state" &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
}

}  // namespace

TensorRecord record_of(const std::string& path, const at::Tensor& tensor) {
  return {.name = path,
          .dtype = tensor.scalar_type(),
          .shape = tensor.sizes().vec(),
          .dim_order = dim_order_of(tensor),
          .device = DeviceTypeName(tensor.device().type(), true)};
}

void place_extents(FilePlan& file, const std::vector<TensorRecord>& tensors) {
  // safetensors allows no padding, so wider types go first to keep every element aligned. Those
  // from a device stay together, so that they can cross to the host in one copy.
  std::ranges::stable_sort(file.extents, std::greater{}, [&](const Extent& extent) {
    const TensorRecord& record = tensors[extent.item];
    return std::pair(c10::elementSize(record.dtype), record.device != "cpu");
  });
  for (Extent& extent : file.extents) {
    extent.begin = file.data_bytes;
    file.data_bytes += extent.bytes;
  }
}

size_t Aliases::find_or_add(const void* address, const at::Tensor& tensor, size_t index) {
  const auto [first, last] = seen_.equal_range(address);
  for (auto seen = first; seen != last; ++seen) {
    if (is_alias(seen->second.first, tensor)) return seen->second.second;
  }
  seen_.emplace(address, std::pair(tensor, index));
  return index;
}

FilePlanner::FilePlanner(std::string lead) : lead_(std::move(lead)) {
  add_file({.name = lead_ + "state.safetensors"});
}

size_t FilePlanner::add_file(FilePlan file) {
  layout_.files.push_back(std::move(file));
  return layout_.files.size() - 1;
}

size_t FilePlanner::file_for(const std::string& name, const Stateful& object, Overlap overlap) {
  const std::string stem =
      makes_a_file_name(name) ? name : fmt::format("state-{}", layout_.files.size());
  const std::string file = lead_ + stem + ".safetensors";
  if (object.role() == Stateful::Role::Model) {
    return add_file({.name = file, .prefix = name + "/", .is_model = true});
  }
  if (object.role() != Stateful::Role::Optimizer) return common_file;
  const bool deferred = overlap == Overlap::Optimizer && object.fenced();
  return add_file({.name = file,
                   .prefix = name + std::string(OptimizerTree::state_path),
                   .deferred = deferred});
}

Value FilePlanner::add_tensor(const std::string& path, const at::Tensor& tensor, size_t file) {
  check_storable(path, tensor);
  const size_t index = layout_.sources.size();
  if (tensor.numel() > 0) {
    const size_t first = aliases_.find_or_add(tensor.const_data_ptr(), tensor, index);
    if (first != index) {
      FilePlan& own = layout_.files[file];
      if (own.is_model && homes_[first] != file) own.name = incomplete_name_for(own.name);
      return reference(tensor_tag, first);
    }
  }
  homes_.push_back(path.starts_with(layout_.files[file].prefix) ? file : common_file);
  layout_.files[homes_.back()].extents.push_back({.bytes = tensor.nbytes(), .item = index});
  layout_.sources.push_back(tensor);
  layout_.manifest.tensors.push_back(record_of(path, tensor));
  return reference(tensor_tag, index);
}

Value FilePlanner::place(const Value& tree, const std::string& root, size_t file) {
  return rewrite(tree, root,
                 [&](const std::string& path, const Value& node) -> std::optional<Value> {
                   if (const auto* tensor = node.get_if<at::Tensor>())
                     return add_tensor(path, *tensor, file);
                   const auto* tagged = node.get_if<Value::Tagged>();
                   if (tagged == nullptr) return std::nullopt;
                   if (tagged->tag == spread_tag || tagged->tag == private_tag)
                     return place(tagged->items.at(0), path, file);
                   if (const auto shard = Shard::in(node)) {
                     if (shard->local.sizes() == shard->shape)
                       return add_tensor(path, shard->local, file);
                     fail<CheckpointError>(
                         "cannot save {}: it is sharded over several ranks. Every rank must save "
                         "it together: do not wrap it in PerRank or pass distributed=False.",
                         path);
                   }
                   check_tag(path, node);
                   return std::nullopt;
                 });
}

void FilePlanner::merge_small_files() {
  const auto is_small = [](const FilePlan& file) {
    size_t bytes = 0;
    for (const Extent& extent : file.extents) bytes += extent.bytes;
    return !file.prefix.empty() && bytes < small_file_bytes;
  };
  std::vector<FilePlan>& files = layout_.files;
  if (static_cast<size_t>(std::ranges::count_if(files, is_small)) <= most_small_files) return;
  FilePlan models{.name = lead_ + "state-models.safetensors", .is_model = true};
  for (FilePlan& file : files) {
    if (!is_small(file)) continue;
    std::ranges::copy(std::exchange(file.extents, {}),
                      std::back_inserter((file.is_model ? models : files[common_file]).extents));
  }
  files.push_back(std::move(models));
}

/// Nothing can tell whether memory on the CPU changed during a copy, at less cost than the copy.
bool FilePlanner::is_on_a_device(const FilePlan& file) const {
  size_t on_host = 0;
  size_t elsewhere = 0;
  for (const Extent& extent : file.extents) {
    (layout_.sources[extent.item].is_cpu() ? on_host : elsewhere) += extent.bytes;
  }
  return elsewhere > 0 && on_host < small_file_bytes;
}

Layout FilePlanner::finish(Value state, Value ranks) {
  merge_small_files();
  std::erase_if(layout_.files, [](const FilePlan& file) { return file.extents.empty(); });
  for (FilePlan& file : layout_.files) {
    file.deferred = file.deferred && is_on_a_device(file);
    place_extents(file, layout_.manifest.tensors);
  }
  std::ranges::stable_sort(layout_.files, {}, &FilePlan::deferred);
  layout_.manifest.state = std::move(state);
  layout_.manifest.ranks = std::move(ranks);
  return std::move(layout_);
}

}  // namespace dlrt
