#include "images/transform.h"

#include <algorithm>
#include <cmath>

#include "images/geometry.h"
#include "support/report.h"

namespace dlrt::data {

void ImageTransform::validate() const {
  require(channels == 1 || channels == 3, "channels must be 1 or 3, not {}", channels);
  constexpr int64_t largest = 16384;
  require(std::min(height, width) >= 1 && std::max(height, width) <= largest,
          "size must be from 1 to {}, not {} x {}", largest, height, width);
  if (const int64_t least = std::max(height, width); resize) {
    require(*resize >= least && *resize <= largest,
            "resize must be at least the crop size ({}) and at most {}, not {}", least, largest,
            *resize);
  }
  for (const auto& [name, range] : {std::pair("scale", scale), {"ratio", ratio}}) {
    require(range[0] >= 0 && range[0] <= range[1] && range[1] > 0 && range[1] <= 1e6,
            "{} must be a (min, max) pair of positive numbers, not {}", name, range);
  }
  require(ratio[0] > 0, "ratio must be above 0, not {}", ratio);
  require(flip >= 0 && flip <= 1, "flip must be a probability from 0 to 1, not {}", flip);
  for (size_t channel = 0; channel < 3; ++channel) {
    require(std::isfinite(mean[channel]) && std::isfinite(1 / std[channel]),
            "mean must be finite and std must not be 0, but mean is {} and std is {}", mean, std);
  }
}

void apply_transform(const ImageTransform& transform, uint64_t key, Image& image) {
  Draws draws(key);
  if (transform.crops && transform.resize) {
    const int64_t shorter = std::min(image.width(), image.height());
    image.resize(*transform.resize * image.width() / shorter,
                 *transform.resize * image.height() / shorter, transform.interpolation);
    image.crop(central_region(transform.width, transform.height, image.width(), image.height()));
  } else if (transform.crops) {
    const bool flips = draws.chance(transform.flip);
    image.crop(
        random_region(transform.scale, transform.ratio, image.width(), image.height(), draws));
    image.resize(transform.width, transform.height, transform.interpolation);
    if (flips) image.flip_horizontally();
  }
  for (const Operation& operation : transform.operations) operation.apply(image, draws);
}

Canvas canvas_for(const ImageTransform& transform) {
  Canvas canvas{.channels = transform.channels,
                .interleaved = transform.channels_last,
                .is_float = transform.normalize == ImageTransform::Normalize::Host};
  if (transform.normalize == ImageTransform::Normalize::None) return canvas;
  for (size_t channel = 0; channel < 3; ++channel) {
    canvas.gain[channel] = static_cast<float>(1 / (255 * transform.std[channel]));
    canvas.offset[channel] = static_cast<float>(-transform.mean[channel] / transform.std[channel]);
  }
  return canvas;
}

}  // namespace dlrt::data
