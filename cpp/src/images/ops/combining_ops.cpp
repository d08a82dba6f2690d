#include <algorithm>
#include <cmath>
#include <numbers>

#include "images/draws.h"
#include "images/ops/checks.h"
#include "images/ops/colours.h"
#include "images/ops/filters.h"
#include "images/ops/warp.h"

namespace dlrt::data::ops {
namespace {

constexpr size_t most_reordered = 64;

/// What an augmentation does at its greatest magnitude.
struct Strengths {
  double shear;
  std::array<double, 2> pixels;
  double degrees;
  double enhancement;
  double lost_bits;
};

constexpr Strengths wide_strengths{0.99, {32, 32}, 135, 0.99, 6};

Strengths usual_strengths(const Image& image) {
  const auto shift = [](int64_t side) { return 150.0 / 331 * static_cast<double>(side); };
  return {0.3, {shift(image.width()), shift(image.height())}, 30, 0.9, 4};
}

Augmentation any_but_invert(Draws& draws) {
  return static_cast<Augmentation>(draws.up_to(static_cast<int64_t>(Augmentation::Equalize)));
}

/// `magnitude` runs from 0 to `bins - 1`.
void augment(Image& image, Draws& draws, Augmentation kind, int64_t magnitude, int64_t bins,
             const Strengths& most, const auto& options) {
  const double level = static_cast<double>(magnitude) / static_cast<double>(bins - 1);
  const double signed_level = draws.chance(0.5) ? -level : level;
  const double factor = 1 + signed_level * most.enhancement;
  const double shear = std::atan(signed_level * most.shear) * 180 / std::numbers::pi;
  const auto shift = [&](size_t axis) { return std::trunc(signed_level * most.pixels[axis]); };
  const auto move = [&](const Affine& affine) {
    warp(image, affine, options.interpolation, options.fill);
  };
  switch (kind) {
    case Augmentation::Identity:
      return;
    case Augmentation::ShearX:
      return move({.shear = {shear, 0}, .center = std::array{0., 0.}});
    case Augmentation::ShearY:
      return move({.shear = {0, shear}, .center = std::array{0., 0.}});
    case Augmentation::TranslateX:
      return move({.translate = {shift(0), 0}});
    case Augmentation::TranslateY:
      return move({.translate = {0, shift(1)}});
    case Augmentation::Rotate:
      return move({.angle = signed_level * most.degrees});
    case Augmentation::Brightness:
      return adjust_brightness(image, factor);
    case Augmentation::Color:
      return adjust_saturation(image, factor);
    case Augmentation::Contrast:
      return adjust_contrast(image, factor);
    case Augmentation::Sharpness:
      return adjust_sharpness(image, factor);
    case Augmentation::Posterize:
      return Posterize{8 - static_cast<int>(std::lrint(level * most.lost_bits))}(image, draws);
    case Augmentation::Solarize:
      return Solarize{255 * (1 - level) - 1e-9}(image, draws);
    case Augmentation::AutoContrast:
      return autocontrast(image);
    case Augmentation::Equalize:
      return equalize(image);
    case Augmentation::Invert:
      return Solarize{0}(image, draws);
  }
}

void require_magnitude(int64_t magnitude, int64_t bins) {
  require(bins >= 2, "num_magnitude_bins must be at least 2, not {}", bins);
  require(magnitude >= 0 && magnitude < bins, "magnitude must be from 0 to {}, not {}", bins - 1,
          magnitude);
}

}  // namespace

void RandomApply::operator()(Image& image, Draws& draws) const {
  if (!draws.chance(p)) return;
  for (const Operation& operation : operations) operation.apply(image, draws);
}

void RandomChoice::validate() const {
  require(!operations.empty(), "RandomChoice needs at least one operation");
  require(weights.empty() || (weights.size() == operations.size() &&
                              std::ranges::min(weights) >= 0 && std::ranges::max(weights) > 0),
          "RandomChoice needs a weight of 0 or more for each of its {} operations, not {}",
          operations.size(), weights);
}

void RandomChoice::operator()(Image& image, Draws& draws) const {
  operations[weights.empty() ? draws.up_to(std::ssize(operations) - 1) : draws.pick(weights)].apply(
      image, draws);
}

void RandomOrder::validate() const {
  require(operations.size() <= most_reordered, "RandomOrder takes at most {} operations",
          most_reordered);
}

void RandomOrder::operator()(Image& image, Draws& draws) const {
  std::array<size_t, most_reordered> room{};
  const std::span order(room.data(), operations.size());
  draw_order(draws, order);
  for (const size_t index : order) operations[index].apply(image, draws);
}

void TrivialAugmentWide::validate() const {
  require_magnitude(0, num_magnitude_bins);
  require_warp_filter(interpolation);
}

void TrivialAugmentWide::operator()(Image& image, Draws& draws) const {
  const Augmentation kind = any_but_invert(draws);
  augment(image, draws, kind, draws.up_to(num_magnitude_bins - 1), num_magnitude_bins,
          wide_strengths, *this);
}

void RandAugment::validate() const {
  require_magnitude(magnitude, num_magnitude_bins);
  require_warp_filter(interpolation);
}

void RandAugment::operator()(Image& image, Draws& draws) const {
  for (int64_t i = 0; i < num_ops; ++i)
    augment(image, draws, any_but_invert(draws), magnitude, num_magnitude_bins,
            usual_strengths(image), *this);
}

void AutoAugment::validate() const {
  require(!policy.empty(), "AutoAugment needs a policy");
  require_warp_filter(interpolation);
  for (const std::vector<Step>& steps : policy) {
    for (const Step& step : steps) require_magnitude(step.magnitude, 10);
  }
}

void AutoAugment::operator()(Image& image, Draws& draws) const {
  for (const Step& step : policy[draws.up_to(std::ssize(policy) - 1)]) {
    if (draws.chance(step.p))
      augment(image, draws, step.augmentation, step.magnitude, 10, usual_strengths(image), *this);
  }
}

}  // namespace dlrt::data::ops
