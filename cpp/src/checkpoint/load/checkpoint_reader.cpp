#include "checkpoint/load/checkpoint_reader.h"

#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

template <class Box>
bool overlaps(const Box& box, c10::IntArrayRef offset, c10::IntArrayRef shape) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (std::max(box.offset[dim], offset[dim]) >=
        std::min(box.offset[dim] + box.shape[dim], offset[dim] + shape[dim])) {
      return false;
    }
  }
  return true;
}

template <class Content>
const Content* entry_of(const Value& dict, std::string_view key) {
  const Value* found = dict.find(key);
  return found != nullptr ? found->get_if<Content>() : nullptr;
}

}  // namespace

CheckpointReader::CheckpointReader(FileSystem& given, Path directory)
    : disk(given), path(std::move(directory)), manifest(load_manifest(disk, path)) {}

const CheckpointReader::Part& CheckpointReader::part(size_t rank) {
  if (const auto known = parts_.find(rank); known != parts_.end()) return known->second;
  Part part{load_part(disk, path, rank, manifest.parts[rank])};
  const auto* pieces = entry_of<Value::Dict>(part.manifest.state, "pieces");
  if (pieces == nullptr || entry_of<Value::List>(part.manifest.state, "own") == nullptr ||
      !part.manifest.parts.empty()) {
    fail<CorruptionError>("{} is not a valid manifest for one rank",
                          (path / part_name(rank)).string());
  }
  for (const auto& [name, piece] : *pieces) {
    if (const auto index = referent(tensor_tag, piece)) part.pieces[path_part(name)] = *index;
  }
  for (TensorRecord& tensor : part.manifest.tensors) {
    for (Chunk& chunk : tensor.chunks) chunk.file += manifest.files.size();
  }
  std::ranges::copy(part.manifest.files, std::back_inserter(manifest.files));
  return parts_[rank] = std::move(part);
}

Manifest CheckpointReader::written_by(int rank) const {
  return manifest.parts.empty() ? manifest : load_part(disk, path, rank, manifest.parts.at(rank));
}

CheckpointReader::View CheckpointReader::view(int rank) {
  const auto entry = [](const Manifest& writer, std::string_view key) {
    const Value* found = writer.ranks.as<Value::List>().front().find(key);
    return found != nullptr ? *found : Value(Value::Dict());
  };
  if (manifest.parts.empty())
    return {manifest.state, Value::List(), entry(manifest, "random"), entry(manifest, "script")};
  const Manifest& own = part(rank).manifest;
  const size_t before = manifest.tensors.size();
  std::ranges::copy(own.tensors, std::back_inserter(manifest.tensors));
  View view{.own = with_tensors_after(before, own.state.at("own")),
            .random = with_tensors_after(before, entry(own, "random")),
            .script = with_tensors_after(before, entry(own, "script"))};
  const auto& values = view.own.as<Value::List>();
  view.state = rewrite(manifest.state, "", [&](const std::string& where, const Value& node) {
    const auto index = referent(own_tag, node);
    if (index >= values.size())
      fail<CorruptionError>("{} lacks {}", (path / part_name(rank)).string(), where);
    return index ? std::optional(values[*index]) : std::nullopt;
  });
  return view;
}

std::vector<Chunk> CheckpointReader::chunks_in(size_t tensor, c10::IntArrayRef offset,
                                               c10::IntArrayRef shape) {
  const TensorRecord& record = manifest.tensors[tensor];
  std::vector<Chunk> chunks;
  for (const Chunk& chunk : record.chunks) {
    if (overlaps(chunk, offset, shape)) chunks.push_back(chunk);
  }
  if (!record.grid) return chunks;
  for (const Cell& cell : manifest.grids[*record.grid]) {
    if (!overlaps(cell, offset, shape)) continue;
    const Part& holder = part(cell.rank);
    const auto index = holder.pieces.find(record.name);
    const TensorRecord* piece =
        index != holder.pieces.end() ? &holder.manifest.tensors[index->second] : nullptr;
    if (piece == nullptr || piece->dtype != record.dtype || piece->shape != cell.shape ||
        piece->chunks.size() != 1) {
      fail<CorruptionError>("{} is missing its shard of {}", (path / part_name(cell.rank)).string(),
                            record.name);
    }
    chunks.emplace_back(piece->chunks.front()).offset = cell.offset;
  }
  return chunks;
}

}  // namespace dlrt
