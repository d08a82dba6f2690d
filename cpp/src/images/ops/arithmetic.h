#pragma once

#include <cstdint>

namespace dlrt::data {

// Unlike std::min and std::max, these take values, and so leave no branch in a vectorised loop.
template <class Number>
constexpr Number smaller(Number a, Number b) {
  return a < b ? a : b;
}
template <class Number>
constexpr Number larger(Number a, Number b) {
  return a > b ? a : b;
}

/// Clipped and truncated.
inline uint8_t to_byte(float value) {
  return static_cast<uint8_t>(static_cast<int>(smaller(larger(value, 0.F), 255.F)));
}

/// `from` at 0, and `to` at 1.
inline float blend(int from, int to, float factor) {
  return static_cast<float>(from) + factor * static_cast<float>(to - from);
}

/// The place inside `size` pixels that `place` mirrors to. `repeats_edge` is NumPy's "symmetric".
inline int64_t reflected(int64_t place, int64_t size, bool repeats_edge = false) {
  const int64_t period = larger<int64_t>(2 * size - (repeats_edge ? 0 : 2), 1);
  const int64_t phase = (place % period + period) % period;
  return phase < size ? phase : period - phase - (repeats_edge ? 1 : 0);
}

}  // namespace dlrt::data
