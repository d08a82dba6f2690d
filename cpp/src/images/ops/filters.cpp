#include "images/ops/filters.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "images/ops/arithmetic.h"
#include "support/vectorize.h"

namespace dlrt::data {
namespace {

/// The weights beyond so many sigmas add up to less than a twentieth of a pixel value.
constexpr double sigmas_that_count = 3.8;

/// Fills in the weights from the middle outwards.
void gaussian_weights(double sigma, std::span<float> weights) {
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double distance = static_cast<double>(i) / sigma;
    weights[i] = static_cast<float>(std::exp(-distance * distance / 2));
    total += (i == 0 ? 1 : 2) * weights[i];
  }
  for (float& weight : weights) weight /= static_cast<float>(total);
}

/// `row` has room for a margin of `across.size() - 1` on each side.
DLRT_VECTORIZED void blur_planes(const Planes& from, const Planes& to,
                                 std::span<const float> across, std::span<const float> down,
                                 float* __restrict row, float* __restrict sums) {
  const int64_t width = from.width;
  for (int64_t line = 0; line < 3 * from.height; ++line) {
    const int64_t y = line % from.height;
    const uint8_t* plane = from.plane(line / from.height);
    const uint8_t* __restrict middle = plane + y * width;
    for (int64_t x = 0; x < width; ++x) row[x] = down[0] * static_cast<float>(middle[x]);
    for (int64_t i = 1; i < std::ssize(down); ++i) {
      const uint8_t* __restrict above = plane + reflected(y - i, from.height) * width;
      const uint8_t* __restrict below = plane + reflected(y + i, from.height) * width;
      const float weight = down[i];
      for (int64_t x = 0; x < width; ++x)
        row[x] += weight * static_cast<float>(above[x] + below[x]);
    }
    for (int64_t x = 0; x < width; ++x) sums[x] = across[0] * row[x] + 0.5F;
    for (int64_t i = 1; i < std::ssize(across); ++i) {
      row[-i] = row[reflected(-i, width)];
      row[width - 1 + i] = row[reflected(width - 1 + i, width)];
    }
    for (int64_t i = 1; i < std::ssize(across); ++i) {
      const float weight = across[i];
      for (int64_t x = 0; x < width; ++x) sums[x] += weight * (row[x - i] + row[x + i]);
    }
    uint8_t* __restrict out = to.data + line * width;
    for (int64_t x = 0; x < width; ++x) out[x] = to_byte(sums[x]);
  }
}

/// Blends with Pillow's SMOOTH filter, which leaves the border as it is.
DLRT_VECTORIZED void sharpen_planes(const Planes& from, const Planes& to, float factor) {
  const int64_t width = from.width;
  std::memcpy(to.data, from.data, 3 * from.area());
  for (int64_t channel = 0; channel < 3; ++channel) {
    for (int64_t y = 1; y < from.height - 1; ++y) {
      const uint8_t* __restrict in = from.plane(channel) + y * width;
      uint8_t* __restrict out = to.plane(channel) + y * width;
#pragma GCC ivdep
      for (int64_t x = 1; x < width - 1; ++x) {
        int sum = 4 * in[x] + 6;
        for (const int64_t place : {x - width, x, x + width})
          sum += in[place - 1] + in[place] + in[place + 1];
        out[x] = to_byte(blend(static_cast<uint16_t>(sum) / 13, in[x], factor));
      }
    }
  }
}

}  // namespace

void gaussian_blur(Image& image, std::array<int64_t, 2> kernel_size, double sigma) {
  const Planes from = image.pixels();
  const auto reach = [&](int64_t size) {
    const int64_t radius = size / 2;
    return static_cast<int64_t>(std::min<double>(radius, sigmas_that_count * sigma + 0.5)) + 1;
  };
  const int64_t wide = reach(kernel_size[0]);
  const int64_t tall = reach(kernel_size[1]);
  auto* sums =
      reinterpret_cast<float*>(image.scratch((2 * from.width + 3 * wide + tall) * sizeof(float)));
  const std::span across(sums + from.width, wide);
  const std::span down(across.data() + wide, tall);
  gaussian_weights(sigma, across);
  gaussian_weights(sigma, down);
  blur_planes(from, image.replace(from.width, from.height), across, down, down.data() + tall + wide,
              sums);
}

void adjust_sharpness(Image& image, double factor) {
  const Planes from = image.pixels();
  sharpen_planes(from, image.replace(from.width, from.height), static_cast<float>(factor));
}

}  // namespace dlrt::data
