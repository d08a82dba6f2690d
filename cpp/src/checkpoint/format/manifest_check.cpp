#include "checkpoint/format/manifest_check.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>

namespace dlrt {
namespace {

constexpr size_t max_files = 1 << 16;

bool is_safe_path(std::string_view path) {
  if (path.starts_with("blobs/")) path.remove_prefix(6);
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  return path.ends_with(".safetensors") && path.size() <= 200 &&
         path.find_first_not_of(allowed) == std::string_view::npos;
}

size_t checked_bytes(const std::vector<int64_t>& shape, c10::ScalarType dtype) {
  auto extent = static_cast<int64_t>(c10::elementSize(dtype));
  for (const int64_t size : shape) {
    expect(!__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent),
           "a tensor has an impossibly large size");
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<size_t>(extent);
}

/// The boxes must form a grid: each dimension is cut into intervals, and each cell appears once.
template <class Box>
void check_tiling(const std::vector<int64_t>& shape, const std::vector<Box>& boxes) {
  constexpr const char* problem = "a tensor's chunks do not cover it exactly";
  std::set<std::vector<int64_t>> corners;
  for (const Box& box : boxes) {
    expect(box.offset.size() == shape.size() && box.shape.size() == shape.size(),
           "a chunk and its tensor have different numbers of dimensions");
    corners.insert(box.offset);
  }
  size_t cells = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    std::set<std::pair<int64_t, int64_t>> intervals;
    for (const Box& box : boxes) intervals.emplace(box.offset[dim], box.shape[dim]);
    int64_t end = 0;
    for (const auto& [begin, size] : intervals) {
      expect(begin == end && size > 0 && size <= shape[dim] - end, problem);
      end += size;
    }
    expect(end == shape[dim], problem);
    cells *= intervals.size();
  }
  expect(cells == boxes.size() && cells == corners.size(), problem);
}

void check_tensor(const TensorRecord& tensor, const std::vector<FileRecord>& files) {
  if (!tensor.dim_order.empty()) {
    std::vector<int64_t> dims(tensor.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    expect(std::ranges::is_permutation(tensor.dim_order, dims), "a tensor has a bad dim_order");
  }
  if (checked_bytes(tensor.shape, tensor.dtype) == 0) {
    expect(tensor.chunks.empty() && !tensor.grid, "an empty tensor has chunks");
    return;
  }
  if (tensor.grid) {
    expect(tensor.chunks.empty(), "a tensor has both chunks and a grid");
    return;
  }
  check_tiling(tensor.shape, tensor.chunks);
  for (const Chunk& chunk : tensor.chunks) {
    expect(chunk.bytes == checked_bytes(chunk.shape, tensor.dtype),
           "a chunk's length does not match its shape");
    expect(chunk.file < files.size(), "a chunk lies in a file that is not listed");
    const FileRecord& file = files[chunk.file];
    expect(chunk.begin >= file.header_bytes && chunk.begin + chunk.bytes <= file.bytes,
           "a chunk lies outside its file's data");
    expect(chunk.begin % c10::elementSize(tensor.dtype) == 0, "a chunk is misaligned");
  }
}

void check_parts(const Manifest& manifest) {
  for (const PartRecord& part : manifest.parts) {
    expect(std::ranges::all_of(part.files, is_safe_path), "it names a file outside the checkpoint");
  }
  std::set<std::pair<size_t, std::vector<int64_t>>> checked;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (!tensor.grid || !checked.emplace(*tensor.grid, tensor.shape).second) continue;
    expect(*tensor.grid < manifest.grids.size(), "a tensor has a grid that is not listed");
    check_tiling(tensor.shape, manifest.grids[*tensor.grid]);
    for (const Cell& cell : manifest.grids[*tensor.grid]) {
      expect(cell.rank >= 0 && cell.rank < std::ssize(manifest.parts),
             "a tensor lies in a part that is not listed");
    }
  }
}

}  // namespace

void check_manifest(const Manifest& manifest) {
  expect(manifest.step >= 0 && manifest.step <= max_step, "its step is out of range");
  expect(manifest.state.get_if<Value::Dict>() != nullptr, "its state is not a dict");
  const auto* ranks = manifest.ranks.get_if<Value::List>();
  expect(ranks != nullptr && ranks->empty() != manifest.parts.empty(),
         "its list of ranks is missing or invalid");
  for (const Value& rank : *ranks) {
    expect(rank.get_if<Value::Dict>() != nullptr && rank.find("random") != nullptr,
           "a rank has no random state");
  }

  expect(manifest.files.size() <= max_files, "it lists too many files");
  std::set<std::string_view> paths;
  for (const FileRecord& file : manifest.files) {
    expect(is_safe_path(file.path), "it names a file outside the checkpoint");
    expect(paths.insert(file.path).second, "it lists a file twice");
    expect(file.header_bytes > 0 && file.header_bytes <= file.bytes, "a header has a bad length");
  }

  std::vector<std::tuple<size_t, size_t, size_t>> ranges;
  for (const TensorRecord& tensor : manifest.tensors) {
    check_tensor(tensor, manifest.files);
    for (const Chunk& chunk : tensor.chunks) {
      ranges.emplace_back(chunk.file, chunk.begin, chunk.begin + chunk.bytes);
    }
  }
  check_parts(manifest);
  std::ranges::sort(ranges);
  for (size_t i = 1; i < ranges.size(); ++i) {
    const auto& [file, begin, end] = ranges[i];
    expect(file != std::get<0>(ranges[i - 1]) || begin >= std::get<2>(ranges[i - 1]),
           "two chunks overlap");
  }
}

}  // namespace dlrt
