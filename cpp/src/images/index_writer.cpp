#include "images/index_writer.h"

#include <algorithm>
#include <fstream>

#include "data/token_header.h"
#include "images/tar.h"
#include "support/hash.h"

namespace dlrt::data {
namespace {

/// An image's hash reaches over a pax header to the .cls file on either side, since labels are
/// taken from the index, and a new label seldom changes a shard's size.
constexpr uint64_t label_margin = 2080;

nlohmann::json describe_tokens(const InputFile& file) {
  std::string start(std::min(file.size(), token_header_bytes), '\0');
  file.read(0, start);
  TokenHeader header;
  try {
    header = header_of(start);
  } catch (const std::runtime_error&) {
    return nlohmann::json::object();  // Embeddings, say. `Tokens` would read it, and refuse it.
  }
  if (!header.dtype || !header.count) return nlohmann::json::object();
  header.completed(file.size(), std::nullopt);
  return {{"offset", header.bytes},
          {"dtype", numpy_code(*header.dtype)},
          {"count", *header.count},
          {"hash", short_hash_of(start.substr(0, header.bytes))}};
}

}  // namespace

nlohmann::json IndexWriter::add_table(const InputFile& shard,
                                      const std::vector<ShardEntry>& entries, uint64_t margin) {
  const size_t offset = tables_.size() * sizeof(IndexEntry);
  std::string content;
  for (const ShardEntry& entry : entries) {
    const auto lead = static_cast<uint32_t>(std::min<uint64_t>(margin, entry.offset));
    const auto trail = static_cast<uint32_t>(
        std::min<uint64_t>(margin, shard.size() - entry.offset - entry.bytes));
    content.resize(entry.bytes + lead + trail);
    shard.read(entry.offset - lead, content);
    tables_.push_back(
        {entry.offset - lead, content.size(), entry.label, short_hash_of(content), lead, trail});
  }
  return {{"offset", offset}, {"count", entries.size()}};
}

/// A shard may suit only `ImageShards` or only `Shards`. The other is told why when it opens it.
nlohmann::json IndexWriter::describe_tar(const InputFile& shard) {
  for_each_member(shard, [](const TarMember&) {});  // Damage suits neither.
  nlohmann::json tables;
  try {
    tables["samples"] = add_table(shard, scan_samples(shard), 0);
  } catch (const Error& error) {
    tables["samples"]["problem"] = error.what();
  }
  nlohmann::json& images = tables["images"];
  try {
    LeftOut left_out;
    const std::vector<ShardEntry> entries = scan_images(shard, left_out);
    images = add_table(shard, entries, label_margin);
    images["has_labels"] =
        std::ranges::any_of(entries, [](const ShardEntry& each) { return each.label != -1; });
    images["unreadable"] = left_out.unreadable;
    images["unlisted"] = left_out.unlisted;
  } catch (const Error& error) {
    images["problem"] = error.what();
  }
  return tables;
}

void IndexWriter::add(const std::string& name, const std::filesystem::path& file) {
  try {
    const InputFile input(file);
    nlohmann::json description = name.ends_with(".tar")
                                     ? describe_tar(input)
                                     : nlohmann::json{{"tokens", describe_tokens(input)}};
    description["bytes"] = input.size();
    shards_[name] = std::move(description);
  } catch (const std::runtime_error& error) {
    fail("cannot index {}: {}", name, error.what());
  }
}

void IndexWriter::write(const std::filesystem::path& file) const {
  const std::string text = shards_.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t length = text.size();
  std::ofstream out(file, std::ios::binary);
  (out << dataset_index_magic).write(reinterpret_cast<const char*>(&length), sizeof(length))
      << text;
  out.write(reinterpret_cast<const char*>(tables_.data()),
            std::ssize(std::as_bytes(std::span(tables_))));
  if (!out.flush()) throw_errno(file);
}

}  // namespace dlrt::data
