#pragma once

#include "dlrt/image_ops.h"

namespace dlrt::data {

/// The parameters of torchvision's `affine`. Angles are in degrees, clockwise.
struct Affine {
  double angle = 0;
  std::array<double, 2> translate{};
  double scale = 1;
  std::array<double, 2> shear{};
  std::optional<std::array<double, 2>> center;  ///< By default, the middle.
};

/// Samples as Pillow does. The image keeps its size.
void warp(Image& image, const Affine& affine, Interpolation interpolation, const ops::Colour& fill);

}  // namespace dlrt::data
