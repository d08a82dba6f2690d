#include "checkpoint/save/metadata_merge.h"

#include <map>
#include <set>

#include "checkpoint/format/manifest_check.h"
#include "checkpoint/format/shard.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Most tensors of a model are cut alike, so each way of cutting is kept once, as a path in a trie
/// that grows by a cell for each rank.
class GridBuilder {
 public:
  explicit GridBuilder(size_t tensors) : ends_(tensors) {}

  void add(size_t tensor, const Cell& cell) {
    if (tensor >= ends_.size()) ends_.resize(tensor + 1);
    const auto [link, is_new] = children_.try_emplace({ends_[tensor], cell}, links_.size() + 1);
    if (is_new) links_.push_back(&link->first);
    ends_[tensor] = link->second;
  }

  void finish(Manifest& manifest) const {
    std::map<size_t, size_t> grids;
    for (size_t tensor = 0; tensor < ends_.size(); ++tensor) {
      if (ends_[tensor] == 0) continue;
      const auto [known, is_new] = grids.try_emplace(ends_[tensor], manifest.grids.size());
      manifest.tensors.at(tensor).grid = known->second;
      if (!is_new) continue;
      Grid& grid = manifest.grids.emplace_back();
      for (size_t node = ends_[tensor]; node != 0; node = links_[node - 1]->first) {
        grid.push_back(links_[node - 1]->second);
      }
      std::ranges::reverse(grid);
    }
  }

 private:
  using Link = std::pair<size_t, Cell>;  ///< A node's parent, where 0 is the root, and its cell.

  std::vector<size_t> ends_;
  std::map<Link, size_t> children_;
  std::vector<const Link*> links_;
};

}  // namespace

std::string write_outline(const RankView& rank_view) {
  Manifest outline = rank_view.common;
  const std::vector<uint64_t> fingerprints = rank_view.fingerprints.get();
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    outline.tensors[rank_view.replicated[i]].chunks = {
        {.hash = fmt::format("{:016x}", fingerprints[i])}};
  }
  return encode_manifest(outline);
}

std::string write_report(const RankView& rank_view, const Manifest& part, const std::string& text) {
  std::map<Cell, Value::List> tensors_by_cell;
  for (const auto& [tensor, cell] : rank_view.cells) tensors_by_cell[cell].emplace_back(tensor);
  Value::List cells;
  for (auto& [cell, tensors] : tensors_by_cell) {
    cells.emplace_back(
        Value::List{Shard::list(cell.offset), Shard::list(cell.shape), std::move(tensors)});
  }
  Value::List files;
  for (const FileRecord& file : part.files) files.emplace_back(file.path);
  return encode_manifest({.nonfinite = part.nonfinite,
                          .tensors = rank_view.spread.tensors,
                          .state = Value::Dict{{"common", hash_of(write_outline(rank_view))},
                                               {"part", hash_of(text)},
                                               {"files", std::move(files)},
                                               {"cells", std::move(cells)},
                                               {"spread", rank_view.spread.state}}});
}

Merged merge_reports(const RankView& rank_view, const std::vector<std::string>& reports) {
  Merged merged{rank_view.common};
  Manifest& manifest = merged.manifest;
  const Value first = parse_manifest(reports.front()).state;
  GridBuilder grids(manifest.tensors.size());
  std::vector<Value::Dict> spread(first.at("spread").as<Value::List>().size());
  std::set<std::string> nonfinite;

  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Manifest report = parse_manifest(reports[rank]);
    const Value& said = report.state;
    if (said.at("common").as<std::string>() != first.at("common").as<std::string>()) {
      merged.dissenter = rank;
      return merged;
    }
    PartRecord& part = manifest.parts.emplace_back(PartRecord{said.at("part").as<std::string>()});
    for (const Value& file : said.at("files").as<Value::List>()) {
      part.files.push_back(file.as<std::string>());
    }
    for (const Value& entry : said.at("cells").as<Value::List>()) {
      const auto& fields = entry.as<Value::List>();
      const Cell cell{rank, Shard::sizes(fields.at(0)), Shard::sizes(fields.at(1))};
      for (const int64_t tensor : Shard::sizes(fields.at(2))) grids.add(tensor, cell);
    }

    const Value dicts = with_tensors_after(manifest.tensors.size(), said.at("spread"));
    for (size_t i = 0; i < spread.size(); ++i) {
      std::ranges::copy(dicts.as<Value::List>().at(i).as<Value::Dict>(),
                        std::back_inserter(spread[i]));
    }
    for (const TensorRecord& tensor : report.tensors) {
      if (std::ranges::count(tensor.shape, 0) == 0) {
        grids.add(manifest.tensors.size(),
                  {rank, std::vector<int64_t>(tensor.shape.size()), tensor.shape});
      }
      manifest.tensors.push_back(tensor);
    }

    nonfinite.insert(report.nonfinite.begin(), report.nonfinite.end());
  }

  grids.finish(manifest);
  manifest.nonfinite.assign(nonfinite.begin(), nonfinite.end());
  manifest.state = rewrite(manifest.state, "", [&](const std::string&, const Value& node) {
    const auto index = referent(spread_tag, node);
    return index ? std::optional<Value>(spread[*index]) : std::nullopt;
  });
  try {
    check_manifest(manifest);
  } catch (const CorruptionError& error) {
    fail<CheckpointError>(
        "the ranks' shards do not combine into complete tensors ({}). Each sharded tensor must be "
        "split into a regular grid, on a device mesh that includes all ranks",
        error.what());
  }
  return merged;
}

std::vector<std::string> disagreements(const std::string& a, const std::string& b) {
  const auto described = [](const std::string& outline) {
    const Manifest manifest = parse_manifest(outline);
    return rewrite(manifest.state, "", [&](const std::string&, const Value& node) {
      const auto index = referent(tensor_tag, node);
      if (!index) return std::optional<Value>();
      const TensorRecord& tensor = manifest.tensors[*index];
      return std::optional<Value>(fmt::format(
          "{} [{}] on {}{}", c10::toString(tensor.dtype), fmt::join(tensor.shape, ", "),
          tensor.device, tensor.chunks.empty() ? "" : ", checksum " + tensor.chunks.front().hash));
    });
  };
  std::vector<std::string> lines = differences(described(a), described(b));
  if (lines.empty()) lines.emplace_back("the order of a dict's keys, or which tensors are tied");
  return lines;
}

}  // namespace dlrt
