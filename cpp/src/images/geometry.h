#pragma once

#include <vector>

#include "dlrt/images.h"

// Which pixels make which. All of it is pure, and the random crop is stored format.
namespace dlrt::data {

/// One direction of a crop and a resize: the source's pixels from `begin` to `end` become `size`
/// pixels, of which `count` are kept, from `first` on.
struct Axis {
  double begin = 0;
  double end = 0;
  int64_t size = 0;
  int64_t first = 0;
  int64_t count = 0;
  bool reversed = false;

  /// How many source pixels make one.
  double shrinkage() const { return (end - begin) / static_cast<double>(size); }
};

struct Framing {
  Axis x;
  Axis y;
};

Framing frame(const ImageTransform& transform, int64_t width, int64_t height, uint64_t key);

/// Each kept pixel of an axis, as a weighted sum of `span` neighbours.
struct Taps {
  int64_t begin = 0;  ///< The first source pixel that is used.
  int64_t length = 0;
  int64_t span = 0;
  std::vector<int64_t> first;  ///< For each kept pixel, counted from `begin`.
  std::vector<float> weights;  ///< `span` for each.
};

/// With Pillow's antialiasing: when shrinking, the filter widens in proportion.
Taps taps_for(const Axis& axis, ImageTransform::Interpolation interpolation);

}  // namespace dlrt::data
