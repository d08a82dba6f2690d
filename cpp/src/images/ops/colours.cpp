#include "images/ops/colours.h"

#include <algorithm>
#include <numeric>

#include "images/ops/arithmetic.h"
#include "support/vectorize.h"

namespace dlrt::data {
namespace {

/// ITU-R 601.
int luminance(int red, int green, int blue) {
  return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

/// Calls `change` with each pixel's three bytes.
void for_each_pixel(const Planes& image, const auto& change) {
  uint8_t* __restrict red = image.plane(0);
  uint8_t* __restrict green = image.plane(1);
  uint8_t* __restrict blue = image.plane(2);
  const int64_t area = image.area();
#pragma GCC ivdep
  for (int64_t i = 0; i < area; ++i) change(red[i], green[i], blue[i]);
}

DLRT_VECTORIZED int64_t total_luminance(const Planes& image) {
  int64_t total = 0;
  for_each_pixel(image,
                 [&](int red, int green, int blue) { total += luminance(red, green, blue); });
  return total;
}

DLRT_VECTORIZED void saturate(const Planes& image, float factor) {
  for_each_pixel(image, [factor](uint8_t& red, uint8_t& green, uint8_t& blue) {
    const int gray = luminance(red, green, blue);
    red = to_byte(blend(gray, red, factor));
    green = to_byte(blend(gray, green, factor));
    blue = to_byte(blend(gray, blue, factor));
  });
}

/// Hues here run from 0 to 6.
template <bool Rounds>
void turn_hue(const Planes& image, float turn) {
  const int steps = static_cast<int>(turn * 255);
  for_each_pixel(image, [turn, steps](uint8_t& red, uint8_t& green, uint8_t& blue) {
    const int r = red;
    const int g = green;
    const int b = blue;
    const int most = larger(r, larger(g, b));
    const int spread = most - smaller(r, smaller(g, b));
    int scaled = r == most ? g - b : g == most ? 2 * spread + b - r : 4 * spread + r - g;
    scaled += scaled < 0 ? 6 * spread : 0;
    const auto divisor = static_cast<float>(larger(spread, 1));
    float hue = 0;
    auto chroma = static_cast<float>(spread);
    if constexpr (Rounds) {
      const int byte = static_cast<int>(static_cast<float>(scaled) * 42.5F / divisor);
      hue = static_cast<float>((byte + steps) & 255) * (6.F / 255);
      const int saturation = static_cast<int>(chroma * 255 / static_cast<float>(larger(most, 1)));
      chroma = static_cast<float>(saturation * most) * (1.F / 255);
    } else {
      hue = static_cast<float>(scaled) / divisor + 6 * turn;
      hue += hue < 0 ? 6.F : hue >= 6 ? -6.F : 0.F;
    }
    const auto channel = [&](float phase) {
      float place = hue + phase;
      place -= place >= 6 ? 6.F : 0.F;
      const float depth = larger(smaller(smaller(place, 4 - place), 1.F), 0.F);
      return to_byte(static_cast<float>(most) - chroma * depth + 0.5F);
    };
    red = channel(5);
    green = channel(3);
    blue = channel(1);
  });
}

DLRT_VECTORIZED void turn_hue(const Planes& image, float turn, bool rounds) {
  rounds ? turn_hue<true>(image, turn) : turn_hue<false>(image, turn);
}

DLRT_VECTORIZED std::array<int, 2> least_and_most(std::span<const uint8_t> values) {
  uint8_t least = 255;
  uint8_t most = 0;
  for (const uint8_t value : values) {
    least = smaller(least, value);
    most = larger(most, value);
  }
  return {least, most};
}

Table table_of(const auto& value) {
  Table table{};
  for (int i = 0; i < 256; ++i) table[i] = to_byte(value(i));
  return table;
}

}  // namespace

void map_values(Image& image, const std::function<float(int)>& value) {
  const Table table = table_of(value);
  image.map({table, table, table});
}

void adjust_brightness(Image& image, double factor) {
  map_values(image, [&](int value) { return blend(0, value, static_cast<float>(factor)); });
}

void adjust_contrast(Image& image, double factor) {
  const Planes pixels = image.pixels();
  const auto mean = static_cast<int>((total_luminance(pixels) + pixels.area() / 2) / pixels.area());
  map_values(image, [&](int value) { return blend(mean, value, static_cast<float>(factor)); });
}

void adjust_saturation(Image& image, double factor) {
  saturate(image.pixels(), static_cast<float>(factor));
}

void adjust_hue(Image& image, double turn, bool rounds) {
  turn_hue(image.pixels(), static_cast<float>(turn), rounds);
}

void equalize(Image& image) {
  const Planes pixels = image.pixels();
  std::array<std::array<int64_t, 256>, 3> counts{};
  for_each_pixel(pixels, [&](uint8_t red, uint8_t green, uint8_t blue) {
    ++counts[0][red];
    ++counts[1][green];
    ++counts[2][blue];
  });
  std::array<Table, 3> tables{};
  for (size_t channel = 0; channel < 3; ++channel) {
    const auto& count = counts[channel];
    const int64_t brightest = *std::find_if(count.rbegin(), count.rend(), std::identity());
    const int64_t step = (pixels.area() - brightest) / 255;
    int64_t below = step / 2;
    for (int value = 0; value < 256; ++value) {
      tables[channel][value] = step == 0 ? value : std::min<int64_t>(below / step, 255);
      below += count[value];
    }
  }
  image.map(tables);
}

void autocontrast(Image& image) {
  const Planes pixels = image.pixels();
  std::array<Table, 3> tables{};
  for (int64_t channel = 0; channel < 3; ++channel) {
    const std::array ends = least_and_most({pixels.plane(channel), pixels.plane(channel + 1)});
    const int spread = ends[1] - ends[0];
    tables[channel] = table_of([&](int value) {
      const int stretched = spread == 0 ? value : (value - ends[0]) * 255 / spread;
      return static_cast<float>(stretched);
    });
  }
  image.map(tables);
}

}  // namespace dlrt::data
