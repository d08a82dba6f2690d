#include "images/draws.h"

#include <cmath>
#include <numeric>

#include "data/order.h"

namespace dlrt::data {
namespace {

/// Marsaglia and Tsang's method. As a logarithm, since a small `shape` gives numbers near 0.
double draw_log_gamma(Draws& draws, double shape) {
  const double boost = shape < 1 ? std::log(1 - draws.uniform(0, 1)) / shape : 0;
  const double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
  while (true) {
    const double x = draw_normals(draws)[0];
    const double root = 1 + x / std::sqrt(9 * d);
    const double v = root * root * root;
    if (v > 0 && std::log(1 - draws.uniform(0, 1)) < x * x / 2 + d * (1 - v + std::log(v)))
      return std::log(d * v) + boost;
  }
}

}  // namespace

uint64_t Draws::bits() {
  return derive(key_, count_++);
}

double Draws::uniform(double low, double high) {
  return low + (high - low) * (static_cast<double>(bits() >> 11) * 0x1p-53);
}

int64_t Draws::up_to(int64_t most) {
  return static_cast<int64_t>(bits() % (most + 1));
}

size_t Draws::pick(std::span<const double> weights) {
  double left = uniform(0, std::accumulate(weights.begin(), weights.end(), 0.0));
  size_t index = 0;
  while (index + 1 < weights.size() && left >= weights[index]) left -= weights[index++];
  return index;
}

std::array<double, 2> draw_normals(Draws& draws) {
  while (true) {  // Marsaglia's polar method.
    const double x = draws.uniform(-1, 1);
    const double y = draws.uniform(-1, 1);
    const double square = x * x + y * y;
    if (square <= 0 || square >= 1) continue;
    const double factor = std::sqrt(-2 * std::log(square) / square);
    return {x * factor, y * factor};
  }
}

double draw_beta(Draws& draws, double alpha) {
  const double first = draw_log_gamma(draws, alpha);
  return 1 / (1 + std::exp(draw_log_gamma(draws, alpha) - first));
}

void draw_order(Draws& draws, std::span<size_t> order) {
  for (size_t i = 0; i < order.size(); ++i) {
    order[i] = i;
    std::swap(order[i], order[draws.up_to(static_cast<int64_t>(i))]);
  }
}

}  // namespace dlrt::data
