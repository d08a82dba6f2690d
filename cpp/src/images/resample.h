#pragma once

#include "images/decoder.h"
#include "images/geometry.h"

namespace dlrt::data {

/// How many floats `resample` needs to work in.
size_t resampling_floats(const Taps& across);

/// Resizes and rounds to whole pixel values, a few rows at a time, so that nothing in between
/// leaves the cache. `source` starts at the taps' `begin`.
void resample(const Pixels& source, const Taps& across, const Taps& down, float* work,
              const Planes& out);

}  // namespace dlrt::data
