#pragma once

#include "dlrt/images.h"
#include "images/layout.h"

namespace dlrt::data {

/// Runs the transform's own crop and then its operations. What they draw is stored format.
void apply_transform(const ImageTransform& transform, uint64_t key, Image& image);

Canvas canvas_for(const ImageTransform& transform);

}  // namespace dlrt::data
