#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/manifest.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

using nlohmann::json;

json encode_tree(const Value& value);

json encode_items(const Value::List& items) {
  json result = json::array();
  for (const Value& item : items) result.push_back(encode_tree(item));
  return result;
}

json with_tag(const std::string& tag, json content) {
  json result = json::object();
  result[tag] = std::move(content);
  return result;
}

json encode_tree(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* integer = value.get_if<int64_t>()) return *integer;
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (const auto* list = value.get_if<Value::List>()) return encode_items(*list);
  if (const auto* real = value.get_if<double>()) {
    if (std::isfinite(*real)) return *real;
    return with_tag("float", json::array({std::bit_cast<int64_t>(*real)}));
  }
  if (const auto* tagged = value.get_if<Value::Tagged>()) {
    return with_tag(tagged->tag, encode_items(tagged->items));
  }
  if (const auto* dict = value.get_if<Value::Dict>()) {
    json items = json::array();
    for (const auto& [key, item] : *dict) {
      items.push_back(encode_tree(key));
      items.push_back(encode_tree(item));
    }
    return with_tag("dict", std::move(items));
  }
  return nullptr;
}

json encode_tensor(const TensorRecord& tensor) {
  json result;
  result["name"] = tensor.name;
  result["dtype"] = stored_type(tensor.dtype)->name;
  result["shape"] = tensor.shape;
  result["device"] = tensor.device;
  if (!tensor.dim_order.empty()) result["dim_order"] = tensor.dim_order;
  if (tensor.grid) result["grid"] = *tensor.grid;
  json& chunks = result["chunks"] = json::array();
  for (const Chunk& chunk : tensor.chunks) {
    json& entry = chunks.emplace_back();
    entry["file"] = chunk.file;
    entry["begin"] = chunk.begin;
    entry["bytes"] = chunk.bytes;
    entry["offset"] = chunk.offset;
    entry["shape"] = chunk.shape;
    entry["xxh3"] = chunk.hash;
  }
  return result;
}

json encode_ranges(const std::vector<SaveRange>& ranges) {
  json result = json::array();
  for (const SaveRange& range : ranges) {
    result.push_back(json::array({range.job, range.generation, range.first, range.last}));
  }
  return result;
}

json encode_provenance(const Provenance& provenance) {
  json result;
  result["id"] = provenance.run;
  result["job"] = provenance.job;
  result["ancestors"] = encode_ranges(provenance.lineage.ancestors);
  result["abandoned"] = encode_ranges(provenance.lineage.abandoned);
  result["rejected"] = encode_ranges(provenance.lineage.rejected);
  if (const auto& id = provenance.lineage.unrecorded) result["unrecorded"] = id->name();
  if (provenance.is_transient) result["transient"] = true;
  result["rollbacks"] = provenance.rollbacks;
  result["changes_after_step"] = provenance.habits.changes_after_step;
  result["evaluates_after_step"] = provenance.habits.evaluates_after_step;

  json& pins = result["pins"] = json::array();
  for (const PinRule& rule : provenance.pins) {
    json& entry = pins.emplace_back();
    entry["until"] = rule.until.name();
    if (rule.every) entry["every"] = *rule.every;
    if (!rule.best) continue;
    entry["metric"] = rule.best->metric;
    entry["mode"] = rule.best->mode == Best::Mode::Max ? "max" : "min";
    entry["k"] = rule.best->k;
  }
  return result;
}

}  // namespace

std::string seal_tree(const Value& tree) {
  return seal_manifest(encode_tree(tree).dump());
}

std::shared_ptr<const Description> describe(const Manifest& manifest) {
  Description description{.provenance = manifest.provenance,
                          .parent = manifest.parent,
                          .finite = manifest.nonfinite.empty(),
                          .ranks = std::max(static_cast<int>(manifest.parts.size()), 1)};
  for (const auto& [name, tree] : manifest.state.as<Value::Dict>()) {
    description.names.push_back(path_part(name));
  }
  return std::make_shared<const Description>(std::move(description));
}

std::string part_name(size_t rank) {
  return fmt::format("rank-{}.json", rank);
}

std::optional<size_t> referent(const char* tag, const Value& node) {
  const auto* tagged = node.get_if<Value::Tagged>();
  if (tagged == nullptr || tagged->tag != tag || tagged->items.size() != 1) return std::nullopt;
  const auto* index = tagged->items[0].get_if<int64_t>();
  return index != nullptr ? std::optional(static_cast<size_t>(*index)) : std::nullopt;
}

Value with_tensors_after(size_t count, const Value& tree) {
  return rewrite(tree, "", [&](const std::string&, const Value& node) {
    const auto index = referent(tensor_tag, node);
    return index ? std::optional(reference(tensor_tag, count + *index)) : std::nullopt;
  });
}

std::string seal_manifest(std::string_view body) {
  return fmt::format("{}{}{}{}{}", envelope_start, hash_of(body), envelope_middle, body,
                     envelope_end);
}

std::string encode_manifest(const Manifest& manifest) {
  json body;
  body["version"] = manifest.parts.empty() ? 1 : format_version;
  body["step"] = manifest.step;
  body["parent"] = manifest.parent ? json(manifest.parent->name()) : json(nullptr);
  if (!manifest.provenance.run.empty()) body["run"] = encode_provenance(manifest.provenance);
  body["environment"] = manifest.environment;
  body["nonfinite"] = manifest.nonfinite;
  body["state"] = encode_tree(manifest.state);
  body["ranks"] = encode_tree(manifest.ranks);
  json& files = body["files"] = json::array();
  for (const FileRecord& file : manifest.files) {
    files.push_back({{"path", file.path},
                     {"bytes", file.bytes},
                     {"header_bytes", file.header_bytes},
                     {"header_xxh3", file.header_hash}});
  }
  json& tensors = body["tensors"] = json::array();
  for (const TensorRecord& tensor : manifest.tensors) tensors.push_back(encode_tensor(tensor));
  for (const PartRecord& part : manifest.parts) {
    body["parts"].push_back({{"xxh3", part.hash}, {"files", part.files}});
  }
  if (!manifest.parts.empty()) body["grids"] = json::array();
  for (const Grid& grid : manifest.grids) {
    json& cells = body["grids"].emplace_back(json::array());
    for (const Cell& cell : grid)
      cells.push_back(json::array({cell.rank, cell.offset, cell.shape}));
  }

  std::string text = seal_manifest(body.dump());
  if (text.size() > max_manifest_bytes) {
    fail<CheckpointError>(
        "the checkpoint's manifest would take {} bytes, but the limit is {}. Store long lists of "
        "numbers as tensors or NumPy arrays.",
        text.size(), max_manifest_bytes);
  }
  return text;
}

}  // namespace dlrt
