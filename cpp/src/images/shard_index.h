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

/// Each image, with its label.
std::vector<ShardEntry> scan_images(const InputFile& shard, LeftOut& left_out);
/// Each WebDataset sample, from its first member's headers to the end of its last member.
std::vector<ShardEntry> scan_samples(const InputFile& shard);
/// WebDataset passes over files with no extension, and dlrt over a system's litter too.
bool is_sample_member(const std::string& name);
bool is_in_hidden_place(const std::filesystem::path& name);

/// A shard's samples, in the order of their images. They come from its stored index if that still
/// fits the file. Otherwise the shard is scanned, and the index stored unless images were left out.
std::vector<ShardEntry> index_shard(const std::filesystem::path& path, const InputFile& shard,
                                    LeftOut& left_out);
/// The same for `scan_samples`.
std::vector<ShardEntry> index_samples(const std::filesystem::path& path, const InputFile& shard);

}  // namespace dlrt::data
