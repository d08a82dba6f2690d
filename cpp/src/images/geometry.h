#pragma once

#include <vector>

#include "dlrt/image.h"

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

  static Axis whole(int64_t size) { return {0, static_cast<double>(size), size, 0, size}; }
  /// Crops the result.
  void keep(int64_t from, int64_t length);
  /// Resizes the result, which must not be resized yet.
  void stretch(int64_t new_size);
  /// How many source pixels make one.
  double shrinkage() const { return (end - begin) / static_cast<double>(size); }
};

/// torchvision's RandomResizedCrop, in an image of `width` x `height`.
Region random_region(std::array<double, 2> scale, std::array<double, 2> ratio, int64_t width,
                     int64_t height, Draws& draws);
Region central_region(int64_t across, int64_t down, int64_t width, int64_t height);

/// Each kept pixel of an axis, as a weighted sum of `span` neighbours.
struct Taps {
  int64_t begin = 0;  ///< The first source pixel that is used.
  int64_t length = 0;
  int64_t span = 0;
  std::vector<int64_t> first;  ///< For each kept pixel, counted from `begin`.
  std::vector<float> weights;  ///< `span` for each.
};

/// With Pillow's antialiasing: when shrinking, the filter widens in proportion.
void find_taps(const Axis& axis, Interpolation interpolation, Taps& taps);

}  // namespace dlrt::data
