#include "checkpoint/load/safetensors_reader.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/safe_numerics.h>

#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/manifest.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr uint64_t max_safetensors_header = 100'000'000;
constexpr const char* unsharded_name = "model.safetensors";
constexpr const char* shard_index_name = "model.safetensors.index.json";

struct SafetensorsEntry {
  Path path;
  std::shared_ptr<File> file;
  size_t begin = 0;
};
using SafetensorsEntries = std::unordered_map<const c10::TensorImpl*, SafetensorsEntry>;

void read_exactly(File& file, size_t offset, void* into, size_t bytes) {
  if (file.read(offset, {static_cast<std::byte*>(into), bytes}) < bytes) fail("it is truncated");
}

/// On the meta device. Its size in bytes must be `bytes`.
at::Tensor tensor_described_by(const std::string& name, const nlohmann::json& entry, size_t bytes) {
  const std::string dtype = entry.at("dtype");
  const auto* type = std::ranges::find(stored_types, dtype, &StoredType::safetensors);
  if (type == stored_types.end()) fail("{} has the type {}, which dlrt cannot read", name, dtype);
  const std::vector<int64_t> shape = entry.at("shape");
  uint64_t count = 1;
  const bool is_sane = shape.size() <= max_dimensions &&
                       std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }) &&
                       !c10::safe_multiplies_u64(shape, &count) && count <= bytes;
  if (!is_sane || count * c10::elementSize(type->dtype) != bytes)
    fail("the shape of {} does not match its size", name);
  return at::detail::empty_meta(shape, type->dtype);
}

/// Adds the tensors that are `wanted`, or all if that is empty.
void add_safetensors_file(FileSystem& disk, const Path& path, const std::set<std::string>& wanted,
                          Value::Dict& tree, SafetensorsEntries& entries) {
  const std::shared_ptr<File> file = disk.open(path, Access::Cached);
  uint64_t length = 0;
  read_exactly(*file, 0, &length, sizeof length);
  if (length > max_safetensors_header) fail("it does not start as a safetensors file does");
  std::string text(length, '\0');
  read_exactly(*file, sizeof length, text.data(), length);
  const size_t start = sizeof length + length;
  const nlohmann::json header = nlohmann::json::parse(text);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__" || (!wanted.empty() && !wanted.contains(name))) continue;
    const size_t begin = entry.at("data_offsets").at(0);
    const size_t end = entry.at("data_offsets").at(1);
    if (begin > end || end > file->size() - start) fail("it is truncated");
    const at::Tensor tensor = tensor_described_by(name, entry, end - begin);
    entries[tensor.unsafeGetTensorImpl()] = {path, file, start + begin};
    tree.emplace_back(name, tensor);
  }
}

/// It reads only the rows that the box has a part of.
at::Tensor read_box(const SafetensorsEntry& entry, const at::Tensor& whole,
                    const std::vector<int64_t>& offset, const std::vector<int64_t>& shape) {
  std::vector<int64_t> rows = whole.sizes().vec();
  if (!rows.empty()) rows[0] = shape[0];
  at::Tensor box = at::detail::empty_cpu(rows, whole.scalar_type());
  const size_t skipped = rows.empty() ? 0 : offset[0] * whole.stride(0) * whole.element_size();
  read_exactly(*entry.file, entry.begin + skipped, box.mutable_data_ptr(), box.nbytes());
  for (int64_t dim = 1; dim < box.dim(); ++dim) box = box.narrow(dim, offset[dim], shape[dim]);
  return box;
}

template <class Work>
auto naming_file(const Path& path, const Work& work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    fail<CheckpointError>("cannot read {}", error.what());
  } catch (const std::exception& error) {
    fail<CheckpointError>("cannot read {}: {:.200}. Copy or download it again.", path.string(),
                          error.what());
  }
}

/// Each file, with the tensors to take from it.
std::map<Path, std::set<std::string>> safetensors_files(FileSystem& disk, const Path& path) {
  if (disk.status(path)) return {{path, {}}};
  if (disk.status(path / unsharded_name)) return {{path / unsharded_name, {}}};
  const Path index = path / shard_index_name;
  return naming_file(index, [&] {
    const nlohmann::json content =
        nlohmann::json::parse(read_text(disk, index, max_safetensors_header));
    std::map<Path, std::set<std::string>> files;
    for (const auto& [key, name] : content.at("weight_map").items())
      files[path / Path(name.get<std::string>()).filename()].insert(key);
    return files;
  });
}

}  // namespace

bool is_safetensors_folder(FileSystem& disk, const Path& folder) {
  return disk.status(folder / unsharded_name) || disk.status(folder / shard_index_name);
}

ImportedFile open_safetensors(FileSystem& disk, const Path& path) {
  Value::Dict tree;
  const auto entries = std::make_shared<SafetensorsEntries>();
  for (const auto& file : safetensors_files(disk, path))
    naming_file(file.first,
                [&] { add_safetensors_file(disk, file.first, file.second, tree, *entries); });
  return {std::move(tree),
          [entries](const at::Tensor& whole, const auto& offset, const auto& shape) {
            const SafetensorsEntry& entry = entries->at(whole.unsafeGetTensorImpl());
            return naming_file(entry.path, [&] { return read_box(entry, whole, offset, shape); });
          }};
}

}  // namespace dlrt
