#pragma once

#include "checkpoint/load/checkpoint_reader.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

struct ImportedCheckpoint {
  std::unique_ptr<CheckpointReader> reader;
  /// If the file holds nothing but one model's weights, the entry of the state that they are for.
  std::optional<std::string> only_model;
};

/// Presents another library's checkpoint as one of dlrt's for `objects`, which are those of
/// `whole_state` that are to be loaded. It undoes what commonly differs: an outer dict, the
/// prefixes of DDP and torch.compile, tied weights that were saved once, another floating-point
/// type, and an optimizer's numbered parameters.
ImportedCheckpoint import_checkpoint(FileSystem& disk, const Path& path, const ImportedFile& file,
                                     const State& objects, const State& whole_state,
                                     const RenameKey& rename);

}  // namespace dlrt
