#include "images/resample.h"

#include <algorithm>
#include <cstring>

#include "support/vectorize.h"

// The sums and their order are stored format: a resumed run must get the same pixels.
namespace dlrt::data {
namespace {

/// Eight rows are resized across at once, one in each lane.
constexpr int64_t lanes = 8;
using Floats = float __attribute__((vector_size(32), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(32), aligned(4), may_alias));

int64_t whole_lanes(int64_t count) {
  return (count + lanes - 1) / lanes * lanes;
}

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

/// Of an 8 x 8 block.
template <class Vector>
void transpose(std::array<Vector, lanes>& rows) {
  std::array<Vector, lanes> pairs;
  std::array<Vector, lanes> quads;
  for (size_t i = 0; i < lanes; i += 2) {
    pairs[i] = DLRT_SHUFFLE(Ints, rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = DLRT_SHUFFLE(Ints, rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (size_t i = 0; i < lanes / 2; ++i) {
    const size_t from = i / 2 * 4 + i % 2;
    quads[2 * i] = DLRT_SHUFFLE(Ints, pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    quads[2 * i + 1] = DLRT_SHUFFLE(Ints, pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (size_t i = 0; i < lanes / 2; ++i) {
    rows[i] = DLRT_SHUFFLE(Ints, quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    rows[i + 4] = DLRT_SHUFFLE(Ints, quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

/// Gives each pixel as `red | green << 8 | blue << 16`. `Span` is a constant where that lets the
/// loop unroll.
template <class Span>
void blend_columns(const Floats* columns, const Taps& taps, Span span, Ints* out) {
  const float* weights = taps.weights.data();
  for (const int64_t first : taps.first) {
    Ints pixel{};
    for (int64_t channel = 0; channel < 3; ++channel) {
      Floats sum = Floats{} + 0.5F;  // So that cutting off the fraction rounds.
      for (int64_t tap = 0; tap < span; ++tap)
        sum += columns[3 * (first + tap) + channel] * weights[tap];
      Ints value = __builtin_convertvector(sum, Ints);
      value = value < 0 ? 0 : value;
      pixel |= (value > 255 ? 255 : value) << (8 * channel);
    }
    *out++ = pixel;
    weights += span;
  }
}

void split_pixels(const int32_t* __restrict pixels, int64_t width, int64_t area,
                  uint8_t* __restrict out) {
#pragma GCC ivdep
  for (int64_t x = 0; x < width; ++x) {
    for (int64_t channel = 0; channel < 3; ++channel)
      out[channel * area + x] = static_cast<uint8_t>(pixels[x] >> (8 * channel));
  }
}

}  // namespace

size_t resampling_floats(const Taps& across) {
  return 2 * lanes * (whole_lanes(3 * across.length) + whole_lanes(std::ssize(across.first)));
}

/// Rows are blended first, since that vectorises best and leaves fewer of them for the columns.
DLRT_VECTORIZED void resample(const Pixels& source, const Taps& across, const Taps& down,
                              float* work, const Planes& out) {
  using Lanes = float __attribute__((vector_size(32)));
  using IntLanes = int32_t __attribute__((vector_size(32)));
  const int64_t values = 3 * across.length;
  const int64_t wide = whole_lanes(values) / lanes;       // Vectors in a row, before it is resized,
  const int64_t narrow = whole_lanes(out.width) / lanes;  // and after.
  std::fill_n(work, resampling_floats(across), 0.F);
  auto* const rows = reinterpret_cast<Floats*>(work);
  Floats* const columns = rows + lanes * wide;
  auto* const new_columns = reinterpret_cast<Ints*>(columns + lanes * wide);
  Ints* const new_rows = new_columns + lanes * narrow;

  for (int64_t top = 0; top < out.height; top += lanes) {
    const int64_t count = std::min(lanes, out.height - top);
    for (int64_t lane = 0; lane < count; ++lane) {
      const uint8_t* first = source.data + down.first[top + lane] * source.stride;
      const float* weights = &down.weights[(top + lane) * down.span];
      float* sums = work + lane * wide * lanes;
      blend_some_rows<false>(down.span, first, source.stride, weights, values, sums);
      for (int64_t done = 4; done < down.span; done += 4) {
        blend_some_rows<true>(down.span - done, first + done * source.stride, source.stride,
                              weights + done, values, sums);
      }
    }
    for (int64_t x = 0; x < wide; ++x) {
      std::array<Lanes, lanes> block;
      for (int64_t i = 0; i < lanes; ++i) block[i] = rows[i * wide + x];
      transpose(block);
      for (int64_t i = 0; i < lanes; ++i) columns[lanes * x + i] = block[i];
    }
    if (across.span == 2) {
      blend_columns(columns, across, std::integral_constant<int64_t, 2>(), new_columns);
    } else if (across.span == 3) {
      blend_columns(columns, across, std::integral_constant<int64_t, 3>(), new_columns);
    } else if (across.span == 4) {
      blend_columns(columns, across, std::integral_constant<int64_t, 4>(), new_columns);
    } else {
      blend_columns(columns, across, across.span, new_columns);
    }
    for (int64_t x = 0; x < narrow; ++x) {
      std::array<IntLanes, lanes> block;
      for (int64_t i = 0; i < lanes; ++i) block[i] = new_columns[lanes * x + i];
      transpose(block);
      for (int64_t i = 0; i < lanes; ++i) new_rows[i * narrow + x] = block[i];
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      split_pixels(reinterpret_cast<const int32_t*>(new_rows + lane * narrow), out.width,
                   out.area(), out.data + (top + lane) * out.width);
    }
  }
}

}  // namespace dlrt::data
