#pragma once

#include <filesystem>
#include <vector>

#include "data/input_file.h"
#include "images/left_out.h"

namespace dlrt::data {

struct ShardEntry {
  uint64_t offset = 0;
  uint64_t bytes = 0;
  int64_t label = -1;
};

/// A shard's samples, in the order of their images. They come from its stored index if that still
/// fits the file. Otherwise the shard is scanned, and the index stored unless images were left out.
std::vector<ShardEntry> index_shard(const std::filesystem::path& path, const InputFile& shard,
                                    LeftOut& left_out);

}  // namespace dlrt::data
