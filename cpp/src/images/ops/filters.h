#pragma once

#include "dlrt/image.h"

// Each pixel from its neighbours.
namespace dlrt::data {

/// `kernel_size` is across and down.
void gaussian_blur(Image& image, std::array<int64_t, 2> kernel_size, double sigma);
void adjust_sharpness(Image& image, double factor);

}  // namespace dlrt::data
