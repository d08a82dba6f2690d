#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/staging.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// One checkpoint, with its manifest read.
struct Stored {
  FileSystem& disk;
  Path path;
  Manifest manifest;
};

/// Loads `objects`, and `random` unless it is null. Throws `Damage`, or a `CheckpointError` for
/// a mismatch, before it changes any of them.
void load_objects(const Stored& checkpoint, const State& objects, Stateful* random, bool strict,
                  Staging& staging);

/// The checkpoint's whole state, in new tensors on the CPU.
Value load_tree(const Stored& checkpoint, Staging& staging);

}  // namespace dlrt
