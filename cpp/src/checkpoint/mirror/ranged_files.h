#pragma once

#include "checkpoint/mirror/listing.h"
#include "support/file_system.h"

namespace dlrt {

/// `disk`, on which the tensor files that a checkpoint lacks are read from `store`, range by range.
/// It is only for reading. `store` must have `memory_transfers`, and is asked for the size of any
/// object that `known` lacks. Without `covers_shared`, a shared file that `disk` lacks is missing.
std::unique_ptr<FileSystem> with_ranged_files(FileSystem& disk, Store& store,
                                              const CheckpointId& id, const Objects& known,
                                              bool covers_shared);

}  // namespace dlrt
