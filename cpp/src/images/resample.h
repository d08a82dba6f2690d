#pragma once

#include <array>

#include "images/decoder.h"
#include "images/geometry.h"

namespace dlrt::data {

/// The form of a finished image.
struct Canvas {
  bool interleaved = false;  ///< Rows, columns, channels; or else channels, rows, columns.
  bool is_float = false;     ///< Each value is `pixel * gain + offset`; or else the uint8 pixel.
  std::array<float, 3> gain{};
  std::array<float, 3> offset{};
};

/// Resizes, rounds to whole pixel values and writes the result, one row at a time, so that nothing
/// in between leaves the cache. `source` starts at the taps' `begin`.
void resample(const Pixels& source, const Taps& across, const Taps& down, const Canvas& canvas,
              std::byte* out);

}  // namespace dlrt::data
