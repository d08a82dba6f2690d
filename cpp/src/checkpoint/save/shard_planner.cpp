#include "checkpoint/save/shard_planner.h"

#include <algorithm>

#include "checkpoint/format/storable.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// More writers than this, or smaller pieces, would only be more files for each rank to restore.
constexpr int64_t most_writers = 256;
constexpr int64_t least_piece_bytes = 64 << 10;

}  // namespace

Value ShardPlanner::place(const std::string& name, const Stateful& object, size_t file) {
  file_ = file;
  Value tree = object.state_dict();
  if (object.is_per_rank()) return place_own(tree, name);

  const std::vector<std::string> listed = object.per_rank_keys();
  if (const auto* entries = tree.get_if<Value::Dict>(); entries != nullptr && !listed.empty()) {
    const std::unordered_set<std::string> keys(listed.begin(), listed.end());
    Value::Dict placed;
    for (const auto& [key, value] : *entries) {
      const std::string path = name + "/" + path_part(key);
      const bool is_own = keys.contains(path_part(key)) && !Shard::in(value);
      placed.emplace_back(key, is_own ? place_own(value, path) : place_common(value, path));
    }
    tree = std::move(placed);
  } else {
    tree = place_common(tree, name);
  }
  split_replicated();
  replicated_.clear();
  return tree;
}

Value ShardPlanner::place_own(const Value& tree, const std::string& path) {
  own_.push_back(planner_.place(tree, path, file_));
  return reference(own_tag, own_.size() - 1);
}

Value ShardPlanner::place_common(const Value& tree, const std::string& root) {
  return rewrite(tree, root,
                 [&](const std::string& path, const Value& node) -> std::optional<Value> {
                   if (const auto* tensor = node.get_if<at::Tensor>()) {
                     return reference(tensor_tag, add_replicated(path, *tensor));
                   }
                   const auto* tagged = node.get_if<Value::Tagged>();
                   if (tagged == nullptr) return std::nullopt;
                   if (tagged->tag == spread_tag) return place_spread(tagged->items.at(0), path);
                   if (tagged->tag == private_tag) return place_own(tagged->items.at(0), path);
                   if (const auto shard = Shard::in(node))
                     return reference(tensor_tag, add_shard(path, *shard));
                   check_tag(path, node);
                   return std::nullopt;
                 });
}

Value ShardPlanner::place_spread(const Value& entries, const std::string& root) {
  std::vector<TensorRecord>& records = rank_view_.spread.tensors;
  spread_.push_back(rewrite(entries, root, [&](const std::string& path, const Value& node) {
    check_tag(path, node);
    const auto* tensor = node.get_if<at::Tensor>();
    if (Shard::in(node))
      fail<CheckpointError>(
          "cannot save {}: its local shard is itself a sharded tensor, which is not supported.",
          path);
    if (tensor == nullptr) return std::optional<Value>();
    const Value piece = planner_.add_tensor(path, *tensor, file_);
    pieces_.emplace_back(records.emplace_back(uniquely_named(path, *tensor)).name, piece);
    return std::optional(reference(tensor_tag, records.size() - 1));
  }));
  return reference(spread_tag, spread_.size() - 1);
}

/// A part's pieces are found by their tensors' names, and two paths can read alike.
TensorRecord ShardPlanner::uniquely_named(const std::string& path, const at::Tensor& tensor) {
  TensorRecord record = record_of(path, tensor);
  while (!names_.insert(record.name).second) record.name += '#';
  return record;
}

size_t ShardPlanner::add_replicated(const std::string& path, const at::Tensor& tensor) {
  check_storable(path, tensor);
  const size_t index = rank_view_.common.tensors.size();
  if (tensor.numel() > 0) {
    const size_t first = aliases_.find_or_add(tensor.const_data_ptr(), tensor, index);
    if (first != index) return first;
    replicated_.push_back({index, tensor});
    rank_view_.replicated.push_back(index);
    all_replicated_.push_back(tensor);
  }
  rank_view_.common.tensors.push_back(uniquely_named(path, tensor));
  return index;
}

size_t ShardPlanner::add_shard(const std::string& path, const Shard& shard) {
  const at::Tensor& local = shard.local;
  check_storable(path, local);
  const size_t index = rank_view_.common.tensors.size();
  // Not by the data's address, which an empty shard lacks: all ranks must find the same ties.
  const auto [first, is_new] = shards_.try_emplace(
      {local.storage().unsafeGetStorageImpl(), local.storage_offset(), shard.shape}, index);
  if (!is_new) return first->second;

  TensorRecord& record = rank_view_.common.tensors.emplace_back(uniquely_named(path, local));
  record.shape = shard.shape;
  if (local.is_contiguous()) record.dim_order.clear();
  if (static_cast<int64_t>(index) % shard.replicas == shard.replica)
    write(index, local, shard.offset);
  return index;
}

void ShardPlanner::write(size_t index, const at::Tensor& piece, std::vector<int64_t> offset) {
  if (piece.numel() == 0) return;
  const std::string& name = rank_view_.common.tensors[index].name;
  pieces_.emplace_back(name, planner_.add_tensor(name, piece, file_));
  rank_view_.cells.emplace_back(index, Cell{rank_, std::move(offset), piece.sizes().vec()});
}

/// Lays the tensors end to end, and cuts that into equal stretches between rows.
void ShardPlanner::split_replicated() {
  int64_t total = 0;
  for (const Replicated& each : replicated_) total += static_cast<int64_t>(each.tensor.nbytes());
  const int64_t writers =
      std::clamp(total / least_piece_bytes, int64_t{1}, std::min<int64_t>(ranks_, most_writers));
  const int64_t stride = ranks_ / writers;  // Spreads them over the nodes.
  if (rank_ % stride != 0 || rank_ / stride >= writers) return;
  const int64_t begin = total * (rank_ / stride) / writers;
  const int64_t end = total * (rank_ / stride + 1) / writers;

  int64_t at = 0;
  for (const auto& [index, tensor] : replicated_) {
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    const int64_t rows = bytes > least_piece_bytes ? tensor.size(0) : 1;
    const auto rows_before = [&](int64_t edge) {
      const int64_t row_bytes = bytes / rows;
      return std::clamp((edge - at + row_bytes - 1) / row_bytes, int64_t{0}, rows);
    };
    const int64_t first = rows_before(begin);
    const int64_t count = rows_before(end) - first;
    std::vector<int64_t> offset(tensor.dim());
    if (count == rows) {
      write(index, tensor, std::move(offset));
    } else if (count > 0) {
      offset[0] = first;
      write(index, tensor.detach().narrow(0, first, count), std::move(offset));
    }
    at += bytes;
  }
}

Layout ShardPlanner::finish(Value state, Value ranks) {
  Layout layout = planner_.finish(
      Value::Dict{{"pieces", std::move(pieces_)}, {"own", std::move(own_)}}, std::move(ranks));
  rank_view_.common.state = std::move(state);
  rank_view_.common.ranks = Value::List();
  rank_view_.spread.state = std::move(spread_);
  layout.replicated = std::move(all_replicated_);
  layout.rank_view = std::move(rank_view_);
  return layout;
}

}  // namespace dlrt
