#include "checkpoint/manifest_check.h"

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
           "a tensor has an absurd size");
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<size_t>(extent);
}

/// The chunks must form a grid: each dimension is cut into intervals, and each cell appears once.
void check_tiling(const TensorRecord& tensor) {
  std::set<std::vector<int64_t>> corners;
  for (const Chunk& chunk : tensor.chunks) corners.insert(chunk.offset);
  constexpr const char* problem = "a tensor's chunks do not tile it";
  size_t cells = 1;
  for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    std::set<std::pair<int64_t, int64_t>> intervals;
    for (const Chunk& chunk : tensor.chunks) intervals.emplace(chunk.offset[dim], chunk.shape[dim]);
    int64_t end = 0;
    for (const auto& [begin, size] : intervals) {
      expect(begin == end && size > 0 && size <= tensor.shape[dim] - end, problem);
      end += size;
    }
    expect(end == tensor.shape[dim], problem);
    cells *= intervals.size();
  }
  expect(cells == tensor.chunks.size() && cells == corners.size(), problem);
}

void check_tensor(const TensorRecord& tensor, const std::vector<FileRecord>& files) {
  if (!tensor.dim_order.empty()) {
    std::vector<int64_t> dims(tensor.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    expect(std::ranges::is_permutation(tensor.dim_order, dims), "a tensor has a bad dim_order");
  }
  if (checked_bytes(tensor.shape, tensor.dtype) == 0) {
    expect(tensor.chunks.empty(), "an empty tensor has chunks");
    return;
  }
  for (const Chunk& chunk : tensor.chunks) {
    expect(chunk.offset.size() == tensor.shape.size() && chunk.shape.size() == tensor.shape.size(),
           "a chunk and its tensor differ in their dimensions");
    expect(chunk.bytes == checked_bytes(chunk.shape, tensor.dtype),
           "a chunk's length does not match its shape");
    expect(chunk.file < files.size(), "a chunk lies in a file that is not listed");
    const FileRecord& file = files[chunk.file];
    expect(chunk.begin >= file.header_bytes && chunk.begin + chunk.bytes <= file.bytes,
           "a chunk lies outside its file's data");
    expect(chunk.begin % c10::elementSize(tensor.dtype) == 0, "a chunk is misaligned");
  }
  check_tiling(tensor);
}

}  // namespace

void check_manifest(const Manifest& manifest) {
  expect(manifest.step >= 0 && manifest.step <= max_step, "its step is out of range");
  expect(manifest.state.get_if<Value::Dict>() != nullptr, "its state is not a dict");
  const auto* ranks = manifest.ranks.get_if<Value::List>();
  expect(ranks != nullptr && !ranks->empty(), "it lists no rank");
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
  std::ranges::sort(ranges);
  for (size_t i = 1; i < ranges.size(); ++i) {
    const auto& [file, begin, end] = ranges[i];
    expect(file != std::get<0>(ranges[i - 1]) || begin >= std::get<2>(ranges[i - 1]),
           "two chunks overlap");
  }
}

}  // namespace dlrt
