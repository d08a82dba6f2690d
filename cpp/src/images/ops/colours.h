#pragma once

#include "dlrt/image.h"

// Changes of colour, with Pillow's arithmetic.
namespace dlrt::data {

/// Passes all three channels through a table of `value`'s results, which are clipped and truncated.
void map_values(Image& image, const std::function<float(int)>& value);

void adjust_brightness(Image& image, double factor);
void adjust_contrast(Image& image, double factor);
void adjust_saturation(Image& image, double factor);
void adjust_hue(Image& image, double turn, bool rounds);
void equalize(Image& image);
void autocontrast(Image& image);

}  // namespace dlrt::data
