#include "images/geometry.h"

#include <algorithm>
#include <cmath>

#include "data/order.h"
#include "images/decoder.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

class Draws {
 public:
  explicit Draws(uint64_t key) : key_(key) {}

  double uniform(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(derive(key_, count_++) >> 11), -53);
  }
  int64_t up_to(int64_t most) { return static_cast<int64_t>(derive(key_, count_++) % (most + 1)); }

 private:
  uint64_t key_;
  uint64_t count_ = 0;
};

/// As Python's `round`: a half goes to the even neighbour.
int64_t rounded(double value) {
  return std::llrint(value);
}

Region random_crop(const ImageTransform& transform, int64_t width, int64_t height, Draws& draws) {
  const auto [narrowest, widest] = transform.ratio;
  const auto area = static_cast<double>(width * height);
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double pixels = area * draws.uniform(transform.scale[0], transform.scale[1]);
    const double ratio = std::exp(draws.uniform(std::log(narrowest), std::log(widest)));
    const int64_t across = rounded(std::sqrt(pixels * ratio));
    const int64_t down = rounded(std::sqrt(pixels / ratio));
    if (across > 0 && across <= width && down > 0 && down <= height) {
      return {draws.up_to(width - across), draws.up_to(height - down), across, down};
    }
  }
  // The largest crop of an allowed shape, in the centre.
  const int64_t across =
      std::clamp<int64_t>(rounded(static_cast<double>(height) * widest), 1, width);
  const int64_t down =
      std::clamp<int64_t>(rounded(static_cast<double>(width) / narrowest), 1, height);
  return {(width - across) / 2, (height - down) / 2, across, down};
}

double filter_at(double distance, bool cubic) {
  const double x = std::abs(distance);
  if (!cubic) return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

}  // namespace

void ImageTransform::validate() const {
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

Framing frame(const ImageTransform& transform, int64_t width, int64_t height, uint64_t key) {
  if (transform.resize) {
    const auto centred = [&](int64_t side, int64_t count) {
      const int64_t size = *transform.resize * side / std::min(width, height);
      return Axis{0, static_cast<double>(side), size,
                  rounded(static_cast<double>(size - count) / 2), count};
    };
    return {centred(width, transform.width), centred(height, transform.height)};
  }
  Draws draws(key);
  const bool flipped = draws.uniform(0, 1) < transform.flip;
  const Region crop = random_crop(transform, width, height, draws);
  const auto stretched = [](int64_t begin, int64_t length, int64_t size, bool reversed) {
    return Axis{
        static_cast<double>(begin), static_cast<double>(begin + length), size, 0, size, reversed};
  };
  return {stretched(crop.x, crop.width, transform.width, flipped),
          stretched(crop.y, crop.height, transform.height, false)};
}

Taps taps_for(const Axis& axis, ImageTransform::Interpolation interpolation) {
  const bool cubic = interpolation == ImageTransform::Interpolation::Bicubic;
  const double step = axis.shrinkage();
  const double widening = std::max(step, 1.0);
  const double reach = (cubic ? 2 : 1) * widening;
  const auto least = static_cast<int64_t>(axis.begin);
  const auto most = static_cast<int64_t>(std::ceil(axis.end));
  const auto centre = [&](int64_t i) {
    return axis.begin + (static_cast<double>(axis.first + i) + 0.5) * step;
  };
  // NOLINTBEGIN(bugprone-incorrect-roundings): a negative result is out of range either way.
  const auto low = [&](int64_t i) {
    return std::max(static_cast<int64_t>(centre(i) - reach + 0.5), least);
  };
  const auto high = [&](int64_t i) {
    return std::min(static_cast<int64_t>(centre(i) + reach + 0.5), most);
  };
  // NOLINTEND(bugprone-incorrect-roundings)

  Taps taps{.begin = low(0), .length = high(axis.count - 1) - low(0)};
  for (int64_t i = 0; i < axis.count; ++i) taps.span = std::max(taps.span, high(i) - low(i));
  taps.first.resize(axis.count);
  taps.weights.resize(axis.count * taps.span);
  for (int64_t i = 0; i < axis.count; ++i) {
    const int64_t place = axis.reversed ? axis.count - 1 - i : i;
    // A short window at the far edge is padded on its near side, to stay inside the source.
    const int64_t first = std::min(low(i), taps.begin + taps.length - taps.span);
    taps.first[place] = first - taps.begin;
    const std::span weights(&taps.weights[place * taps.span], taps.span);
    double total = 0;
    for (int64_t pixel = low(i); pixel < high(i); ++pixel) {
      const double weight =
          filter_at((static_cast<double>(pixel) + 0.5 - centre(i)) / widening, cubic);
      weights[pixel - first] = static_cast<float>(weight);
      total += weight;
    }
    for (float& weight : weights) weight *= static_cast<float>(1 / total);
  }
  return taps;
}

}  // namespace dlrt::data
