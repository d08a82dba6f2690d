#include "images/geometry.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dlrt::data {
namespace {

/// As Python's `round`: a half goes to the even neighbour.
int64_t rounded(double value) {
  return std::llrint(value);
}

double filter_at(double distance, Interpolation interpolation) {
  const double x = std::abs(distance);
  if (interpolation == Interpolation::Nearest) return 1;
  if (interpolation == Interpolation::Bilinear) return std::max(1 - x, 0.0);
  if (interpolation == Interpolation::Lanczos) {
    const double angle = std::numbers::pi * x;
    return x == 0 ? 1 : x < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
  }
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

}  // namespace

void Axis::keep(int64_t from, int64_t length) {
  first += reversed ? count - from - length : from;
  count = length;
}

void Axis::stretch(int64_t new_size) {
  *this = {static_cast<double>(first),
           static_cast<double>(first + count),
           new_size,
           0,
           new_size,
           reversed};
}

Region random_region(std::array<double, 2> scale, std::array<double, 2> ratio, int64_t width,
                     int64_t height, Draws& draws) {
  const auto [narrowest, widest] = ratio;
  const auto area = static_cast<double>(width * height);
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double pixels = area * draws.uniform(scale[0], scale[1]);
    const double shape = std::exp(draws.uniform(std::log(narrowest), std::log(widest)));
    const int64_t across = rounded(std::sqrt(pixels * shape));
    const int64_t down = rounded(std::sqrt(pixels / shape));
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

Region central_region(int64_t across, int64_t down, int64_t width, int64_t height) {
  const auto half = [](int64_t spare) { return rounded(static_cast<double>(spare) / 2); };
  return {half(width - across), half(height - down), across, down};
}

void find_taps(const Axis& axis, Interpolation interpolation, Taps& taps) {
  const bool is_nearest = interpolation == Interpolation::Nearest;
  constexpr std::array radii{1.0, 2.0, 0.5, 3.0};  // By filter.
  const double step = axis.shrinkage();
  const double widening = is_nearest ? 1 : std::max(step, 1.0);
  const double reach = radii.at(static_cast<size_t>(interpolation)) * widening;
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
    return std::min(is_nearest ? low(i) + 1 : static_cast<int64_t>(centre(i) + reach + 0.5), most);
  };
  // NOLINTEND(bugprone-incorrect-roundings)

  taps.begin = low(0);
  taps.length = high(axis.count - 1) - taps.begin;
  taps.span = 0;
  for (int64_t i = 0; i < axis.count; ++i) taps.span = std::max(taps.span, high(i) - low(i));
  taps.first.resize(axis.count);
  taps.weights.assign(axis.count * taps.span, 0);
  for (int64_t i = 0; i < axis.count; ++i) {
    const int64_t place = axis.reversed ? axis.count - 1 - i : i;
    // A short window at the far edge is padded on its near side, to stay inside the source.
    const int64_t first = std::min(low(i), taps.begin + taps.length - taps.span);
    taps.first[place] = first - taps.begin;
    const std::span weights(&taps.weights[place * taps.span], taps.span);
    double total = 0;
    for (int64_t pixel = low(i); pixel < high(i); ++pixel) {
      const double weight =
          filter_at((static_cast<double>(pixel) + 0.5 - centre(i)) / widening, interpolation);
      weights[pixel - first] = static_cast<float>(weight);
      total += weight;
    }
    for (float& weight : weights) weight *= static_cast<float>(1 / total);
  }
}

}  // namespace dlrt::data
