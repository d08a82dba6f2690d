#pragma once

#include <optional>

#include "support/file_system.h"

namespace dlrt {

/// A checkpoint of `torch.save`, safetensors or DCP in the directory or one level below it.
std::optional<Path> find_foreign_checkpoint(FileSystem& disk, const Path& directory);

/// Whether its name ends as another library's checkpoints do.
bool has_checkpoint_extension(const Path& file);

}  // namespace dlrt
