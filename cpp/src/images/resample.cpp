#include "images/resample.h"

#include <algorithm>
#include <cstring>

#include "support/vectorize.h"

namespace dlrt::data {
namespace {

/// Red, green, blue, and a lane that is ignored.
using Colour = float __attribute__((vector_size(16)));

/// Sums `Rows` rows into `sums`, which it first clears unless `Add`.
template <int Rows, bool Add>
void blend_rows(const uint8_t* __restrict top, int64_t stride, const float* __restrict weights,
                int64_t count, float* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) {
    float sum = weights[0] * static_cast<float>(top[i]);
    for (int row = 1; row < Rows; ++row)
      sum += weights[row] * static_cast<float>(top[row * stride + i]);
    sums[i] = Add ? sums[i] + sum : sum;
  }
}

template <bool Add>
void blend_some_rows(int64_t rows, const uint8_t* top, int64_t stride, const float* weights,
                     int64_t count, float* sums) {
  if (rows == 1) blend_rows<1, Add>(top, stride, weights, count, sums);
  if (rows == 2) blend_rows<2, Add>(top, stride, weights, count, sums);
  if (rows == 3) blend_rows<3, Add>(top, stride, weights, count, sums);
  if (rows >= 4) blend_rows<4, Add>(top, stride, weights, count, sums);
}

/// `Span` is a constant where that lets the loop unroll.
template <class Span>
void blend_columns(const float* __restrict row, const Taps& taps, Span span,
                   float* __restrict out) {
  const float* weights = taps.weights.data();
  for (const int64_t first : taps.first) {
    Colour sum{0.5F, 0.5F, 0.5F, 0.5F};  // So that cutting off the fraction rounds.
    for (int64_t tap = 0; tap < span; ++tap) {
      Colour pixel;
      std::memcpy(&pixel, row + 3 * (first + tap), sizeof(pixel));
      sum += pixel * *weights++;
    }
    std::memcpy(out, &sum, sizeof(sum));
    out += 4;
  }
}

template <class Number, bool Interleaved>
void paint_row(const float* __restrict colours, int64_t width, int64_t plane, const Canvas& canvas,
               Number* __restrict out) {
  const std::array gain = canvas.gain;
  const std::array offset = canvas.offset;
#pragma GCC ivdep
  for (int64_t x = 0; x < width; ++x) {
    for (int64_t channel = 0; channel < 3; ++channel) {
      const int pixel = std::min(std::max(static_cast<int>(colours[4 * x + channel]), 0), 255);
      Number& place = out[Interleaved ? 3 * x + channel : channel * plane + x];
      if constexpr (std::is_same_v<Number, float>) {
        place = static_cast<float>(pixel) * gain[channel] + offset[channel];
      } else {
        place = static_cast<Number>(pixel);
      }
    }
  }
}

template <class Number>
void paint(const float* colours, int64_t y, int64_t width, int64_t height, const Canvas& canvas,
           std::byte* image) {
  auto* out = reinterpret_cast<Number*>(image);
  if (canvas.interleaved) {
    paint_row<Number, true>(colours, width, 0, canvas, out + 3 * y * width);
  } else {
    paint_row<Number, false>(colours, width, width * height, canvas, out + y * width);
  }
}

/// Rows are blended first, since that vectorises best and leaves fewer of them for the columns.
DLRT_VECTORIZED void resample_rows(const Pixels& source, const Taps& across, const Taps& down,
                                   const Canvas& canvas, float* row, float* colours,
                                   std::byte* out) {
  const int64_t width = std::ssize(across.first);
  const int64_t height = std::ssize(down.first);
  for (int64_t y = 0; y < height; ++y) {
    const uint8_t* top = source.data + down.first[y] * source.stride;
    const float* weights = &down.weights[y * down.span];
    blend_some_rows<false>(down.span, top, source.stride, weights, 3 * across.length, row);
    for (int64_t done = 4; done < down.span; done += 4) {
      blend_some_rows<true>(down.span - done, top + done * source.stride, source.stride,
                            weights + done, 3 * across.length, row);
    }
    if (across.span == 2) {
      blend_columns(row, across, std::integral_constant<int64_t, 2>(), colours);
    } else if (across.span == 3) {
      blend_columns(row, across, std::integral_constant<int64_t, 3>(), colours);
    } else if (across.span == 4) {
      blend_columns(row, across, std::integral_constant<int64_t, 4>(), colours);
    } else {
      blend_columns(row, across, across.span, colours);
    }
    if (canvas.is_float) {
      paint<float>(colours, y, width, height, canvas, out);
    } else {
      paint<uint8_t>(colours, y, width, height, canvas, out);
    }
  }
}

}  // namespace

void resample(const Pixels& source, const Taps& across, const Taps& down, const Canvas& canvas,
              std::byte* out) {
  std::vector<float> row(3 * across.length + 1);  // The last pixel's ignored lane needs one more.
  std::vector<float> colours(4 * across.first.size());
  resample_rows(source, across, down, canvas, row.data(), colours.data(), out);
}

}  // namespace dlrt::data
