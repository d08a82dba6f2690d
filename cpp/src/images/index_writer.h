#pragma once

#include "images/shard_index.h"
#include "streaming/dataset_index.h"

namespace dlrt::data {

/// Makes the index that streaming needs of a folder's tar shards and token files.
class IndexWriter {
 public:
  /// `file` is a local copy of the folder's file `name`.
  void add(const std::string& name, const std::filesystem::path& file);
  void write(const std::filesystem::path& file) const;

 private:
  nlohmann::json describe_tar(const InputFile& shard);
  nlohmann::json add_table(const InputFile& shard, const std::vector<ShardEntry>& entries,
                           uint64_t margin);

  nlohmann::json shards_ = nlohmann::json::object();
  std::vector<IndexEntry> tables_;
};

}  // namespace dlrt::data
