#pragma once

#include "checkpoint/save/dedup_index.h"
#include "checkpoint/save/snapshot.h"
#include "support/file_system.h"

namespace dlrt {

/// A file whose bytes are just its header and then these pieces of a snapshot.
struct PlainFile {
  std::string name;
  std::string header;
  size_t bytes = 0;  ///< With the header.
  size_t first_piece = 0;
  size_t end_piece = 0;
};
/// Is told of each such file before the writer takes any of its pieces.
using PlainFileListener = std::function<void(PlainFile)>;

/// Writes and syncs the snapshot's safetensors files in `directory`, and completes its manifest
/// with their chunks, their hashes and the names of tensors that are not finite.
void write_tensor_files(FileSystem& disk, const Path& directory, Snapshot& snapshot,
                        DedupIndex& dedup_index, const PlainFileListener& listener);

}  // namespace dlrt
