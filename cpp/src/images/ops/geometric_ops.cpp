#include <algorithm>
#include <cmath>
#include <cstring>

#include "images/geometry.h"
#include "images/ops/arithmetic.h"
#include "images/ops/checks.h"
#include "images/ops/warp.h"

namespace dlrt::data::ops {

void Resize::operator()(Image& image, Draws& /*draws*/) const {
  image.resize(width, height, interpolation);
}

void ResizeShorterSide::operator()(Image& image, Draws& /*draws*/) const {
  const bool is_tall = image.width() <= image.height();
  int64_t shorter = size;
  int64_t longer =
      size * std::max(image.width(), image.height()) / std::min(image.width(), image.height());
  if (max_size && longer > *max_size) {
    shorter = *max_size * shorter / longer;
    longer = *max_size;
  }
  image.resize(is_tall ? shorter : longer, is_tall ? longer : shorter, interpolation);
}

void RandomResizedCrop::validate() const {
  require_range("scale", scale, 0, 1e6);
  require_range("ratio", ratio, 1e-6, 1e6);
}

void RandomResizedCrop::operator()(Image& image, Draws& draws) const {
  image.crop(random_region(scale, ratio, image.width(), image.height(), draws));
  image.resize(width, height, interpolation);
}

void Pad::validate() const {
  require(std::ranges::min(padding) >= 0 && std::ranges::max(padding) <= 1 << 20,
          "padding must be from 0 to {}, not {}", 1 << 20, padding);
}

void Pad::operator()(Image& image, Draws& /*draws*/) const {
  const auto [left, top, right, bottom] = padding;
  if (left + top + right + bottom == 0) return;
  const Planes from = image.pixels();
  const Planes to = image.replace(left + from.width + right, top + from.height + bottom);
  const auto inside = [&](int64_t place, int64_t size) {
    return mode == Mode::Edge ? std::clamp<int64_t>(place, 0, size - 1)
                              : reflected(place, size, mode == Mode::Symmetric);
  };
  for (int64_t channel = 0; channel < 3; ++channel) {
    if (mode == Mode::Constant) std::memset(to.plane(channel), fill[channel], to.area());
    for (int64_t y = -top; y < from.height + bottom; ++y) {
      if (mode == Mode::Constant && (y < 0 || y >= from.height)) continue;
      const uint8_t* in = from.plane(channel) + inside(y, from.height) * from.width;
      uint8_t* out = to.plane(channel) + (top + y) * to.width + left;
      std::memcpy(out, in, from.width);
      if (mode == Mode::Constant) continue;
      for (int64_t x = -left; x < 0; ++x) out[x] = in[inside(x, from.width)];
      for (int64_t x = from.width; x < from.width + right; ++x) out[x] = in[inside(x, from.width)];
    }
  }
}

void CenterCrop::operator()(Image& image, Draws& draws) const {
  const int64_t across = std::max<int64_t>(width - image.width(), 0);
  const int64_t down = std::max<int64_t>(height - image.height(), 0);
  Pad{{across / 2, down / 2, (across + 1) / 2, (down + 1) / 2}}(image, draws);
  image.crop(central_region(width, height, image.width(), image.height()));
}

void RandomCrop::operator()(Image& image, Draws& draws) const {
  Pad all = pad;
  const std::array lack{width - image.width(), height - image.height()};
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t more =
        std::max<int64_t>(lack[axis] - pad.padding[axis] - pad.padding[axis + 2], 0);
    require(more == 0 || pad_if_needed,
            "RandomCrop takes {} x {} pixels, and the image has {} x {}. Resize it first, or pass "
            "pad_if_needed=True.",
            width, height, image.width(), image.height());
    all.padding[axis] += more;
    all.padding[axis + 2] += more;
  }
  all(image, draws);
  image.crop(
      {draws.up_to(image.width() - width), draws.up_to(image.height() - height), width, height});
}

void RandomHorizontalFlip::operator()(Image& image, Draws& draws) const {
  if (draws.chance(p)) image.flip_horizontally();
}

void RandomVerticalFlip::operator()(Image& image, Draws& draws) const {
  if (draws.chance(p)) image.flip_vertically();
}

void RandomAffine::validate() const {
  require_warp_filter(interpolation);
  require_range("degrees", degrees, -1e6, 1e6);
  require_range("scale", scale, 1e-6, 1e6);
  for (const Range& shear : {shear_x, shear_y}) require_range("shear", shear, -360, 360);
  for (const double most : translate) require_range("translate", {0, most}, 0, 1);
  for (const double place : center.value_or(std::array{0., 0.}))
    require(std::isfinite(place), "center must be finite");
}

void RandomAffine::operator()(Image& image, Draws& draws) const {
  const auto draw = [&](const Range& range) { return draws.uniform(range[0], range[1]); };
  const auto shift = [&](double most) { return std::nearbyint(draws.uniform(-most, most)); };
  const Affine affine{draw(degrees),
                      {shift(translate[0] * static_cast<double>(image.width())),
                       shift(translate[1] * static_cast<double>(image.height()))},
                      draw(scale),
                      {draw(shear_x), draw(shear_y)},
                      center};
  warp(image, affine, interpolation, fill);
}

void RandomErasing::validate() const {
  require_range("scale", scale, 0, 1);
  require_range("ratio", ratio, 1e-6, 1e6);
}

void RandomErasing::operator()(Image& image, Draws& draws) const {
  if (!draws.chance(p)) return;
  const auto area = static_cast<double>(image.width() * image.height());
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double pixels = area * draws.uniform(scale[0], scale[1]);
    const double tallness = std::exp(draws.uniform(std::log(ratio[0]), std::log(ratio[1])));
    const int64_t height = std::llrint(std::sqrt(pixels * tallness));
    const int64_t width = std::llrint(std::sqrt(pixels / tallness));
    if (height >= image.height() || width >= image.width()) continue;
    const Region region{draws.up_to(image.width() - width), draws.up_to(image.height() - height),
                        width, height};
    if (is_last) return image.cover({region, value, deviation, draws.bits()});
    const Planes planes = image.pixels();
    for (int64_t channel = 0; channel < 3; ++channel) {
      for (int64_t y = region.y; y < region.y + height; ++y)
        std::memset(planes.plane(channel) + y * planes.width + region.x, to_byte(value[channel]),
                    width);
    }
    return;
  }
}

}  // namespace dlrt::data::ops
