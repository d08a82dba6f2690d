#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/manifest_check.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

using nlohmann::json;

std::string_view unseal(std::string_view text) {
  constexpr size_t digits = 32;
  constexpr size_t lead = envelope_start.size() + digits + envelope_middle.size();
  expect(text.size() >= lead + envelope_end.size() && text.starts_with(envelope_start) &&
             text.substr(0, lead).ends_with(envelope_middle) && text.ends_with(envelope_end),
         "it is truncated, or is not a manifest");
  const std::string_view body = text.substr(lead, text.size() - lead - envelope_end.size());
  expect(hash_of(body) == text.substr(envelope_start.size(), digits),
         "it does not match its checksum");
  return body;
}

/// Refuses deep nesting before a parser spends memory on it. A level of a tree takes two of JSON.
void check_nesting(std::string_view body) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < body.size(); ++i) {
    const char c = body[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      expect(++depth <= 2 * max_tree_depth + 16, "it is nested too deeply");
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

const json::array_t& items_of(const json& node) {
  return node.get_ref<const json::array_t&>();
}

int64_t decode_integer(const json& node) {
  expect(node.is_number_integer() && (!node.is_number_unsigned() || node.get<int64_t>() >= 0),
         "a field that must be a 64-bit integer has another type");
  return node.get<int64_t>();
}

size_t decode_count(const json& node) {
  const int64_t count = decode_integer(node);
  expect(count >= 0, "it has a negative size");
  return static_cast<size_t>(count);
}

std::vector<int64_t> decode_sizes(const json& node) {
  expect(items_of(node).size() <= max_dimensions, "a tensor has too many dimensions");
  std::vector<int64_t> sizes;
  for (const json& size : node) sizes.push_back(static_cast<int64_t>(decode_count(size)));
  return sizes;
}

Value decode_tree(const json& node, size_t tensor_count) {
  if (node.is_null()) return {};
  if (node.is_boolean()) return node.get<bool>();
  if (node.is_number_float()) return node.get<double>();
  if (node.is_number()) return decode_integer(node);
  if (node.is_string()) return node.get<std::string>();

  expect(node.is_array() || node.size() == 1, "a tagged value does not have exactly one tag");
  const json::array_t& content = items_of(node.is_array() ? node : node.front());
  Value::List items;
  items.reserve(content.size());
  for (const json& item : content) items.push_back(decode_tree(item, tensor_count));
  if (node.is_array()) return items;

  const std::string& tag = node.begin().key();
  if (tag == "dict") {
    expect(items.size() % 2 == 0, "a dict has a key with no value");
    Value::Dict dict;
    dict.reserve(items.size() / 2);
    for (size_t i = 0; i < items.size(); i += 2) {
      dict.emplace_back(std::move(items[i]), std::move(items[i + 1]));
    }
    return dict;
  }
  if (tag == "float") {
    expect(items.size() == 1, "a float entry does not have exactly one value");
    return std::bit_cast<double>(decode_integer(content[0]));
  }
  if (tag == tensor_tag) {
    expect(items.size() == 1 && decode_count(content[0]) < tensor_count,
           "it refers to a tensor that it does not list");
  }
  return Value::Tagged{tag, std::move(items)};
}

TensorRecord decode_tensor(const json& node) {
  const StoredType* type = stored_type(node.at("dtype").get<std::string>());
  expect(type != nullptr, "a tensor has an unknown type");
  TensorRecord tensor{.name = node.at("name"),
                      .dtype = type->dtype,
                      .shape = decode_sizes(node.at("shape")),
                      .device = node.at("device")};
  if (node.contains("dim_order")) tensor.dim_order = decode_sizes(node["dim_order"]);
  if (node.contains("grid")) tensor.grid = decode_count(node["grid"]);
  for (const json& chunk : items_of(node.at("chunks"))) {
    tensor.chunks.push_back({.file = decode_count(chunk.at("file")),
                             .begin = decode_count(chunk.at("begin")),
                             .bytes = decode_count(chunk.at("bytes")),
                             .offset = decode_sizes(chunk.at("offset")),
                             .shape = decode_sizes(chunk.at("shape")),
                             .hash = chunk.at("xxh3")});
  }
  return tensor;
}

CheckpointId decode_id(const json& node) {
  const auto id = CheckpointId::parse(node.get<std::string>());
  expect(id.has_value(), "a parent or an ancestor is not the name of a checkpoint");
  return id.value_or(CheckpointId{});
}

std::vector<SaveRange> decode_ranges(const json& node) {
  std::vector<SaveRange> ranges;
  for (const json& range : items_of(node)) {
    ranges.push_back({range.at(0), decode_integer(range.at(1)), decode_integer(range.at(2)),
                      decode_integer(range.at(3))});
    expect(std::max(ranges.back().first, ranges.back().last) <= max_step, "a range is too long");
  }
  return ranges;
}

Provenance decode_provenance(const json& node) {
  Provenance provenance;
  node.at("id").get_to(provenance.run);
  node.at("job").get_to(provenance.job);
  provenance.lineage.ancestors = decode_ranges(node.at("ancestors"));
  provenance.lineage.abandoned = decode_ranges(node.at("abandoned"));
  provenance.lineage.rejected = decode_ranges(node.at("rejected"));
  for (const json& step : items_of(node.at("rollbacks")))
    provenance.rollbacks.push_back(decode_integer(step));
  provenance.habits = {node.at("changes_after_step"), node.at("evaluates_after_step")};
  provenance.is_transient = node.value("transient", false);
  expect(is_token(provenance.run), "its run ID is invalid");
  if (node.contains("unrecorded")) provenance.lineage.unrecorded = decode_id(node["unrecorded"]);
  for (const json& pin : items_of(node.at("pins"))) {
    PinRule& rule = provenance.pins.emplace_back(PinRule{.until = decode_id(pin.at("until"))});
    if (pin.contains("every")) rule.every = decode_integer(pin["every"]);
    expect(rule.every.value_or(1) >= 1, "its keep_every is less than 1");
    if (!pin.contains("metric")) continue;
    rule.best = Best{pin["metric"], pin.at("mode") == "max" ? Best::Mode::Max : Best::Mode::Min,
                     decode_integer(pin.at("k"))};
  }
  return provenance;
}

template <class Decoder>
auto decode_sealed(std::string_view text, const Decoder& decode) {
  const std::string_view body = unseal(text);
  check_nesting(body);
  try {
    return decode(json::parse(body));
  } catch (const json::exception& error) {
    fail<CorruptionError>("it is malformed ({:.200})", error.what());
  }
}

Manifest decode_body(const json& body) {
  const int64_t version = decode_integer(body.at("version"));
  expect(version >= 1, "it has no valid version");
  if (version > format_version) {
    fail<CheckpointError>(
        "it has format version {}, but this version of dlrt only reads up to {}. Upgrade dlrt.",
        version, format_version);
  }
  Manifest manifest;
  manifest.step = decode_integer(body.at("step"));
  if (const json& parent = body.at("parent"); !parent.is_null())
    manifest.parent = decode_id(parent);
  if (body.contains("run")) manifest.provenance = decode_provenance(body["run"]);
  body.at("environment").get_to(manifest.environment);
  body.at("nonfinite").get_to(manifest.nonfinite);
  for (const json& file : items_of(body.at("files"))) {
    manifest.files.push_back({.path = file.at("path"),
                              .bytes = decode_count(file.at("bytes")),
                              .header_bytes = decode_count(file.at("header_bytes")),
                              .header_hash = file.at("header_xxh3")});
  }
  for (const json& tensor : items_of(body.at("tensors"))) {
    manifest.tensors.push_back(decode_tensor(tensor));
  }
  manifest.state = decode_tree(body.at("state"), manifest.tensors.size());
  manifest.ranks = decode_tree(body.at("ranks"), manifest.tensors.size());
  if (version == 1) return manifest;

  for (const json& part : items_of(body.at("parts"))) {
    manifest.parts.push_back({part.at("xxh3"), part.at("files")});
  }
  for (const json& cells : items_of(body.at("grids"))) {
    Grid& grid = manifest.grids.emplace_back();
    for (const json& cell : items_of(cells)) {
      grid.push_back(
          {decode_integer(cell.at(0)), decode_sizes(cell.at(1)), decode_sizes(cell.at(2))});
    }
  }
  return manifest;
}

/// With a `hash`, the file must have it.
Manifest load_file(FileSystem& disk, const Path& path, const std::string* hash) {
  try {
    const std::string text = read_text(disk, path, max_manifest_bytes);
    expect(hash == nullptr || hash_of(text) == *hash, "it does not match its checksum");
    return decode_manifest(text);
  } catch (const std::system_error& error) {
    throw_unreadable(error, path);
  } catch (const CorruptionError& error) {
    throw CorruptionError(fmt::format("{}: {}", path.string(), error.what()), {path});
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("cannot read {}: {}", path.string(), error.what());
  }
}

}  // namespace

void throw_unreadable(const std::system_error& error, const Path& file) {
  for (const int gone : {ENOENT, ENOTDIR, EIO, EFBIG, ELOOP, EBADMSG, EUCLEAN}) {
    if (error.code().value() == gone) throw CorruptionError(error.what(), {file});
  }
  fail<CheckpointError>("cannot read {}. Nothing was changed.", error.what());
}

std::vector<std::string> files_of(const Manifest& manifest) {
  std::vector<std::string> files;
  files.reserve(manifest.files.size());
  for (const FileRecord& file : manifest.files) files.push_back(file.path);
  for (size_t rank = 0; rank < manifest.parts.size(); ++rank) {
    std::ranges::copy(manifest.parts[rank].files, std::back_inserter(files));
    files.push_back(part_name(rank));
  }
  return files;
}

Path locate(FileSystem& disk, const Path& checkpoint, const std::string& file) {
  const Path name = Path(file).filename();
  const Path blob = checkpoint.parent_path() / blobs_name / name;
  const bool is_blob = is_shared(file) && !disk.exists(checkpoint / name) && disk.exists(blob);
  return is_blob ? blob : checkpoint / name;
}

Manifest parse_manifest(std::string_view text) {
  return decode_sealed(text, decode_body);
}

Value unseal_tree(std::string_view text) {
  return decode_sealed(text, [](const json& body) { return decode_tree(body, 0); });
}

Manifest decode_manifest(std::string_view text) {
  Manifest manifest = parse_manifest(text);
  check_manifest(manifest);
  return manifest;
}

Manifest load_manifest(FileSystem& disk, const Path& checkpoint) {
  return load_file(disk, checkpoint / manifest_name, nullptr);
}

Manifest load_part(FileSystem& disk, const Path& checkpoint, size_t rank,
                   const PartRecord& record) {
  return load_file(disk, checkpoint / part_name(rank), &record.hash);
}

}  // namespace dlrt
