#pragma once

#include "dlrt/checkpoint.h"
#include "support/file_system.h"

namespace dlrt {

/// The files of a Hugging Face model's folder. Empty if it is not one.
std::vector<Path> safetensors_in(FileSystem& disk, const Path& folder);

/// The tensors of all the files, as one flat dict. Only the headers are read now.
ImportedFile open_safetensors(FileSystem& disk, const std::vector<Path>& files);

}  // namespace dlrt
