#pragma once

#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "support/device.h"

namespace dlrt {

/// A few elements of a tensor that should be the same on every rank, on their way to the host.
struct Probe {
  std::string path;
  at::Tensor elements;
  Marker arrival;
};

/// One rank's view of a checkpoint that several write.
struct Share {
  /// The state and its tensors, with no grids yet. It must be the same on every rank.
  Manifest common;
  std::vector<std::pair<size_t, Cell>> cells;  ///< Of those tensors, what this rank writes.
  /// Its `state` lists this rank's entries for each spread dict, whose tensors it writes whole.
  Manifest spread;
  std::vector<Probe> probes;
};

}  // namespace dlrt
