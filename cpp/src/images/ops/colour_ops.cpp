#include "images/draws.h"
#include "images/ops/checks.h"
#include "images/ops/colours.h"
#include "images/ops/filters.h"

namespace dlrt::data::ops {

void ColorJitter::validate() const {
  require_range("brightness", brightness, 0, 1e6);
  require_range("contrast", contrast, 0, 1e6);
  require_range("saturation", saturation, 0, 1e6);
  require_range("hue", hue, -0.5, 0.5);
}

void ColorJitter::operator()(Image& image, Draws& draws) const {
  std::array<size_t, 4> order{};
  draw_order(draws, order);
  const std::array ranges{brightness, contrast, saturation, hue};
  const std::array adjust{adjust_brightness, adjust_contrast, adjust_saturation};
  for (const size_t property : order) {
    const double amount = draws.uniform(ranges[property][0], ranges[property][1]);
    if (property < adjust.size()) {
      if (amount != 1) adjust[property](image, amount);
    } else if (amount != 0) {
      adjust_hue(image, amount, rounds_hue);
    }
  }
}

void Grayscale::operator()(Image& image, Draws& /*draws*/) const {
  adjust_saturation(image, 0);
}

void GaussianBlur::validate() const {
  for (const int64_t size : kernel_size)
    require(size > 0 && size % 2 == 1, "kernel_size must be odd and positive, not {}", size);
  require_range("sigma", sigma, 1e-9, 1e6);
}

void GaussianBlur::operator()(Image& image, Draws& draws) const {
  gaussian_blur(image, kernel_size, draws.uniform(sigma[0], sigma[1]));
}

void Solarize::operator()(Image& image, Draws& /*draws*/) const {
  map_values(image, [&](int value) {
    return static_cast<float>(value < threshold ? value : 255 - value);
  });
}

void Posterize::validate() const {
  require(bits >= 0 && bits <= 8, "bits must be from 0 to 8, not {}", bits);
}

void Posterize::operator()(Image& image, Draws& /*draws*/) const {
  map_values(image,
             [&](int value) { return static_cast<float>(value >> (8 - bits) << (8 - bits)); });
}

void Equalize::operator()(Image& image, Draws& /*draws*/) const {
  equalize(image);
}

void Autocontrast::operator()(Image& image, Draws& /*draws*/) const {
  autocontrast(image);
}

void AdjustSharpness::validate() const {
  require(factor >= 0 && factor <= 1e6, "the sharpness factor must be 0 or more, not {}", factor);
}

void AdjustSharpness::operator()(Image& image, Draws& /*draws*/) const {
  adjust_sharpness(image, factor);
}

}  // namespace dlrt::data::ops
