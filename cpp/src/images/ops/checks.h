#pragma once

#include "dlrt/image_ops.h"
#include "support/report.h"

namespace dlrt::data::ops {

inline void require_range(const char* name, const Range& range, double least, double most) {
  require(least <= range[0] && range[0] <= range[1] && range[1] <= most,
          "{} must be a (min, max) pair from {} to {}, not {}", name, least, most, range);
}

inline void require_warp_filter(Interpolation interpolation) {
  require(interpolation != Interpolation::Lanczos, "a rotation or a shear cannot use Lanczos");
}

}  // namespace dlrt::data::ops
