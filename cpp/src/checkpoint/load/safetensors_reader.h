#pragma once

#include "dlrt/checkpoint.h"
#include "support/file_system.h"

namespace dlrt {

/// Whether it is a Hugging Face model's folder, with `model.safetensors` or an index of shards.
bool is_safetensors_folder(FileSystem& disk, const Path& folder);

/// The tensors of a file or of such a folder, as one flat dict. Only the headers are read now.
ImportedFile open_safetensors(FileSystem& disk, const Path& path);

}  // namespace dlrt
