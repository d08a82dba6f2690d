#pragma once

#include "dlrt/image.h"

// Distributions on top of `Draws`. Like those, they are stored format.
namespace dlrt::data {

/// Two independent numbers of the standard normal distribution.
std::array<double, 2> draw_normals(Draws& draws);
/// Of the Beta distribution with both parameters `alpha`.
double draw_beta(Draws& draws, double alpha);
/// Fills `order` with a permutation of its indices.
void draw_order(Draws& draws, std::span<size_t> order);

}  // namespace dlrt::data
