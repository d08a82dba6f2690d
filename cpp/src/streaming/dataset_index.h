#pragma once

#include <nlohmann/json.hpp>

#include "storage/s3_objects.h"

// The file that describes a folder's shards, which docs/streaming.md specifies.
namespace dlrt::data {

constexpr const char* dataset_index_name = "dlrt-index";
constexpr std::string_view dataset_index_magic = "dlrtidx1";

/// A sample's place in its shard. A table of these is stored as it is.
struct IndexEntry {
  uint64_t offset = 0;
  uint64_t bytes = 0;
  int64_t label = -1;
  uint64_t hash = 0;   ///< XXH3-64 of those bytes.
  uint32_t lead = 0;   ///< Bytes at the start that are hashed, but are no part of the sample,
  uint32_t trail = 0;  ///< and at the end.
};

/// A shard on S3, and what its folder's index says of it.
struct RemoteShard {
  S3Object object;
  nlohmann::json description;  ///< Null if the folder has no index.
  S3Object index;
  uint64_t tables_offset = 0;
};

/// Whether they are all URLs. It refuses a list of which only some are.
bool are_remote(const std::vector<std::filesystem::path>& paths);

/// The shards that each URL stands for: an object, a glob, or a folder's files that match one of
/// `in_folder`. It fails for one that the index has, and that is missing or has another size.
/// `index` is the URL of an index to use in place of each folder's own.
std::vector<RemoteShard> find_shards(const std::vector<std::filesystem::path>& urls,
                                     const std::vector<std::string>& in_folder,
                                     const std::optional<std::string>& index);

}  // namespace dlrt::data
