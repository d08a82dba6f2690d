#include "images/ops/warp.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "images/ops/arithmetic.h"
#include "support/vectorize.h"

namespace dlrt::data {
namespace {

/// Places in the source have 16 bits of fraction, as in Pillow.
constexpr int fraction_bits = 16;
constexpr int64_t half_pixel = 1 << (fraction_bits - 1);
/// Of copies of the edge, around the source, so that no filter needs a test.
constexpr int64_t warp_margin = 2;
constexpr int64_t pixels_a_batch = 256;

/// One coordinate of where an output pixel's centre comes from.
struct Slope {
  int64_t start = 0;
  int64_t per_column = 0;
  int64_t per_row = 0;

  /// Narrows `columns` to those of row `y` that land inside `size` pixels.
  void clip(int64_t y, int64_t size, std::array<int64_t, 2>& columns) const {
    const int64_t last = (size << fraction_bits) - 1;
    const int64_t first = per_column < 0 ? last - start - y * per_row : start + y * per_row;
    const int64_t step = std::abs(per_column);
    if (first > last || (first < 0 && step == 0)) columns[1] = 0;
    if (first > last || step == 0) return;
    if (first < 0) columns[0] = std::max(columns[0], (step - 1 - first) / step);
    columns[1] = std::min(columns[1], (last - first) / step + 1);
  }
};

std::array<Slope, 2> slopes_of(const Affine& affine, int64_t width, int64_t height) {
  constexpr double radians = std::numbers::pi / 180;
  const double turn = affine.angle * radians;
  const double tangent = std::tan(affine.shear[0] * radians);
  const double lean = affine.shear[1] * radians;
  // The forward matrix is [a b; c d] times the scale, and its determinant is the scale's square.
  const double a = std::cos(turn - lean) / std::cos(lean);
  const double c = std::sin(turn - lean) / std::cos(lean);
  const double b = -a * tangent - std::sin(turn);
  const double d = std::cos(turn) - c * tangent;
  const std::array centre = affine.center.value_or(
      std::array{static_cast<double>(width) / 2, static_cast<double>(height) / 2});
  const auto fixed = [](double value, double limit) {
    return static_cast<int64_t>(
        std::floor(std::clamp(value, -limit, limit) * 2 * half_pixel + 0.5));
  };
  const auto slope = [&](double own_centre, double across, double down) {
    const double start = own_centre + across * (0.5 - centre[0] - affine.translate[0]) +
                         down * (0.5 - centre[1] - affine.translate[1]);
    return Slope{fixed(start, 1e12), fixed(across, 1e4), fixed(down, 1e4)};
  };
  return {slope(centre[0], d / affine.scale, -b / affine.scale),
          slope(centre[1], -c / affine.scale, a / affine.scale)};
}

/// An image with each pixel as `red | green << 8 | blue << 16`, and a margin.
struct Packed {
  uint32_t* corner = nullptr;
  int64_t stride = 0;

  const uint32_t* at(int64_t x, int64_t y) const {
    return corner + (y >> fraction_bits) * stride + (x >> fraction_bits);
  }
};

void pack_pixels(const Planes& from, const Packed& to) {
  const int64_t width = from.width;
  const int64_t area = from.area();
  for (int64_t y = -warp_margin; y < from.height + warp_margin; ++y) {
    const uint8_t* __restrict in = from.data + std::clamp<int64_t>(y, 0, from.height - 1) * width;
    uint32_t* __restrict out = to.corner + y * to.stride;
    for (int64_t x = 0; x < width; ++x) out[x] = in[x] | in[area + x] << 8 | in[2 * area + x] << 16;
    std::fill_n(out - warp_margin, warp_margin, out[0]);
    std::fill_n(out + width, warp_margin, out[width - 1]);
  }
}

/// Where a run of output pixels comes from.
struct Run {
  int64_t x, y, step_x, step_y, count;
};

void sample_nearest(const Packed& source, Run run, uint32_t* __restrict out) {
  for (int64_t i = 0; i < run.count; ++i, run.x += run.step_x, run.y += run.step_y)
    out[i] = *source.at(run.x, run.y);
}

void sample_bilinear(const Packed& source, Run run, uint32_t* __restrict out) {
  run.x -= half_pixel;
  run.y -= half_pixel;
  // Fetching is done by itself, so that the arithmetic can be vectorised.
  std::array<uint32_t, 2 * pixels_a_batch> upper;  // NOLINT(*-member-init): filled next.
  std::array<uint32_t, 2 * pixels_a_batch> lower;  // NOLINT(*-member-init)
  for (int64_t i = 0; i < run.count; ++i) {
    const uint32_t* pixel = source.at(run.x + i * run.step_x, run.y + i * run.step_y);
    std::memcpy(&upper[2 * i], pixel, 2 * sizeof(uint32_t));
    std::memcpy(&lower[2 * i], pixel + source.stride, 2 * sizeof(uint32_t));
  }
  auto x = static_cast<uint32_t>(run.x);
  auto y = static_cast<uint32_t>(run.y);
  for (int64_t i = 0; i < run.count; ++i, x += run.step_x, y += run.step_y) {
    const auto right = static_cast<int>(x >> 5 & 2047);
    const auto down = static_cast<int>(y >> 5 & 2047);
    uint32_t pixel = 0;
    for (int shift = 0; shift < 24; shift += 8) {
      const auto across = [&](const auto& pairs) {
        const auto left = static_cast<int>(pairs[2 * i] >> shift & 255);
        return left * 2048 + right * (static_cast<int>(pairs[2 * i + 1] >> shift & 255) - left);
      };
      pixel |= (across(upper) * 2048 + down * (across(lower) - across(upper))) >> 22 << shift;
    }
    out[i] = pixel;
  }
}

void sample_bicubic(const Packed& source, Run run, uint32_t* __restrict out) {
  using Channels = float __attribute__((vector_size(16)));
  using Numbers = int32_t __attribute__((vector_size(16)));
  const auto cubic = [](const std::array<Channels, 4>& v, int64_t place) {
    const float t = static_cast<float>(place & (2 * half_pixel - 1)) / (2 * half_pixel);
    const Channels third = v[1] - v[0] - v[2] + v[3];
    return v[1] + t * (v[2] - v[0] + t * (v[0] - v[1] - third + t * third));
  };
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t x = run.x - half_pixel + i * run.step_x;
    const int64_t y = run.y - half_pixel + i * run.step_y;
    std::array<Channels, 4> rows{};
    for (int64_t row = 0; row < 4; ++row) {
      std::array<Channels, 4> pixels{};
      for (int64_t column = 0; column < 4; ++column) {
        const auto pixel =
            static_cast<int32_t>(source.at(x, y)[(row - 1) * source.stride + column - 1]);
        pixels[column] = __builtin_convertvector((pixel >> Numbers{0, 8, 16, 24}) & 255, Channels);
      }
      rows[row] = cubic(pixels, x);
    }
    const Channels value = cubic(rows, y);
    out[i] = to_byte(value[0]) | to_byte(value[1]) << 8 | to_byte(value[2]) << 16;
  }
}

DLRT_VECTORIZED void warp_planes(const Planes& from, const Packed& source,
                                 const std::array<Slope, 2>& slopes, Interpolation interpolation,
                                 const Planes& to) {
  pack_pixels(from, source);
  const auto& [across, down] = slopes;
  const int64_t area = to.area();
  std::array<uint32_t, pixels_a_batch> pixels{};
  for (int64_t y = 0; y < to.height; ++y) {
    std::array<int64_t, 2> columns{0, to.width};
    across.clip(y, from.width, columns);
    down.clip(y, from.height, columns);
    for (int64_t x = columns[0]; x < columns[1]; x += pixels_a_batch) {
      const Run run{across.start + x * across.per_column + y * across.per_row,
                    down.start + x * down.per_column + y * down.per_row, across.per_column,
                    down.per_column, std::min(pixels_a_batch, columns[1] - x)};
      if (interpolation == Interpolation::Nearest) {
        sample_nearest(source, run, pixels.data());
      } else if (interpolation == Interpolation::Bilinear) {
        sample_bilinear(source, run, pixels.data());
      } else {
        sample_bicubic(source, run, pixels.data());
      }
      uint8_t* __restrict out = to.data + y * to.width + x;
#pragma GCC ivdep
      for (int64_t i = 0; i < run.count; ++i) {
        for (int64_t channel = 0; channel < 3; ++channel)
          out[channel * area + i] = static_cast<uint8_t>(pixels[i] >> (8 * channel));
      }
    }
  }
}

}  // namespace

void warp(Image& image, const Affine& affine, Interpolation interpolation,
          const ops::Colour& fill) {
  const Planes from = image.pixels();
  const int64_t stride = from.width + 2 * warp_margin;
  auto* packed = reinterpret_cast<uint32_t*>(
      image.scratch(stride * (from.height + 2 * warp_margin) * sizeof(uint32_t)));
  const Planes to = image.replace(from.width, from.height);
  for (int64_t channel = 0; channel < 3; ++channel)
    std::memset(to.plane(channel), fill[channel], to.area());
  const bool only_moves =
      affine.angle == 0 && affine.scale == 1 && affine.shear == std::array{0., 0.} &&
      std::ranges::all_of(affine.translate, [](double by) { return by == std::trunc(by); });
  warp_planes(from, {packed + warp_margin * stride + warp_margin, stride},
              slopes_of(affine, from.width, from.height),
              only_moves ? Interpolation::Nearest : interpolation, to);
}

}  // namespace dlrt::data
