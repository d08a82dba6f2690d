#include "images/layout.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "images/draws.h"
#include "support/vectorize.h"

namespace dlrt::data {
namespace {

/// `value` turns a channel and a pixel into a `Number`.
template <class Number>
void paint_with(const Planes& image, const Canvas& canvas, std::byte* bytes, const auto& value) {
  auto* __restrict out = reinterpret_cast<Number*>(bytes);
  const uint8_t* __restrict in = image.data;
  const int64_t area = image.area();
  if (canvas.interleaved && canvas.channels == 3) {
    for (int64_t i = 0; i < area; ++i) {
      for (int64_t channel = 0; channel < 3; ++channel)
        out[3 * i + channel] = value(channel, in[channel * area + i]);
    }
    return;
  }
  for (int64_t channel = 0; channel < canvas.channels; ++channel) {
    for (int64_t i = channel * area; i < (channel + 1) * area; ++i) out[i] = value(channel, in[i]);
  }
}

}  // namespace

DLRT_VECTORIZED void split_channels(const Pixels& from, const Planes& to) {
  const int64_t width = to.width;
  const int64_t area = to.area();
  for (int64_t y = 0; y < to.height; ++y) {
    const uint8_t* __restrict in = from.data + y * from.stride;
    uint8_t* __restrict out = to.data + y * width;
#pragma GCC ivdep
    for (int64_t x = 0; x < width; ++x) {
      for (int64_t channel = 0; channel < 3; ++channel)
        out[channel * area + x] = in[3 * x + channel];
    }
  }
}

void join_channels(const Planes& from, uint8_t* to) {
  paint(from, nullptr, {.interleaved = true}, reinterpret_cast<std::byte*>(to));
}

DLRT_VECTORIZED void copy_window(const Planes& from, int64_t x, int64_t y, bool mirrors_x,
                                 bool mirrors_y, const Planes& to) {
  const int64_t width = to.width;
  for (int64_t channel = 0; channel < 3; ++channel) {
    for (int64_t row = 0; row < to.height; ++row) {
      const int64_t source = y + (mirrors_y ? to.height - 1 - row : row);
      const uint8_t* __restrict in = from.plane(channel) + source * from.width + x;
      uint8_t* __restrict out = to.plane(channel) + row * width;
      if (mirrors_x) {
        for (int64_t i = 0; i < width; ++i) out[i] = in[width - 1 - i];
      } else {
        std::memcpy(out, in, width);
      }
    }
  }
}

void apply_tables(const Planes& image, const std::array<Table, 3>& tables) {
  for (int64_t channel = 0; channel < 3; ++channel) {
    const Table table = tables[channel];
#pragma GCC unroll 8
    for (uint8_t& value : std::span(image.plane(channel), image.area())) value = table[value];
  }
}

DLRT_VECTORIZED void paint(const Planes& image, const std::array<Table, 3>* tables,
                           const Canvas& canvas, std::byte* out) {
  const auto normalized = [gain = canvas.gain, offset = canvas.offset](int64_t channel, int pixel) {
    return static_cast<float>(pixel) * gain[channel] + offset[channel];
  };
  if (!canvas.is_float) {
    if (tables != nullptr) apply_tables(image, *tables);
    paint_with<uint8_t>(image, canvas, out, [](int64_t, uint8_t pixel) { return pixel; });
  } else if (tables == nullptr) {
    paint_with<float>(image, canvas, out, normalized);
  } else {
    std::array<std::array<float, 256>, 3> values{};
    for (int64_t channel = 0; channel < 3; ++channel) {
      for (size_t i = 0; i < 256; ++i)
        values[channel][i] = normalized(channel, (*tables)[channel][i]);
    }
    paint_with<float>(image, canvas, out,
                      [&](int64_t channel, uint8_t pixel) { return values[channel][pixel]; });
  }
}

void paint_patch(const Patch& patch, int64_t width, int64_t height, const Canvas& canvas,
                 std::byte* out) {
  const Region& region = patch.region;
  const int64_t step = canvas.interleaved ? canvas.channels : 1;
  Draws draws(patch.key);
  std::array<double, 2> noise{};
  for (int64_t channel = 0; channel < canvas.channels; ++channel) {
    const int64_t start = canvas.interleaved ? channel : channel * width * height;
    const float deviation = patch.deviation[channel];
    for (int64_t y = region.y; y < region.y + region.height; ++y) {
      const int64_t first = start + step * (y * width + region.x);
      for (int64_t x = 0; x < region.width; ++x) {
        float value = patch.value[channel];
        if (deviation != 0) {
          if (x % 2 == 0) noise = draw_normals(draws);
          value += deviation * static_cast<float>(noise[x % 2]);
        }
        if (canvas.is_float) {
          reinterpret_cast<float*>(out)[first + step * x] = value;
        } else {
          const float pixel = (value - canvas.offset[channel]) / canvas.gain[channel];
          out[first + step * x] = static_cast<std::byte>(std::lrint(std::clamp(pixel, 0.F, 255.F)));
        }
      }
    }
  }
}

}  // namespace dlrt::data
