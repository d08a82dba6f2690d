#include "dlrt/image_ops.h"

#include <gmock/gmock.h>

#include <random>

#include "images/lazy_image.h"

namespace dlrt::test {
namespace {

using data::Interpolation;
namespace ops = data::ops;

std::vector<data::Operation> every_operation() {
  const ops::RandomAffine affine{{-180, 180}, {0.3, 0.3}, {0.3, 3}, {-40, 40}, {-40, 40}};
  std::vector<data::Operation> all{
      ops::CenterCrop{21, 34},
      ops::RandomCrop{19, 8, {{1, 2, 3, 4}, {}, ops::Pad::Mode::Reflect}, true},
      ops::Pad{{9, 0, 1, 30}, {}, ops::Pad::Mode::Symmetric},
      ops::RandomHorizontalFlip{},
      ops::RandomVerticalFlip{},
      ops::ColorJitter{{0.2, 1.8}, {0.2, 1.8}, {0.2, 1.8}, {-0.5, 0.5}},
      ops::ColorJitter{.hue = {-0.5, 0.5}, .rounds_hue = false},
      ops::GaussianBlur{{23, 3}},
      ops::RandomErasing{.is_last = false},
      ops::RandAugment{},
      ops::TrivialAugmentWide{.interpolation = Interpolation::Bilinear}};
  for (const auto filter :
       {Interpolation::Nearest, Interpolation::Bilinear, Interpolation::Bicubic}) {
    ops::RandomAffine filtered = affine;
    filtered.interpolation = filter;
    all.insert(all.end(), {filtered, ops::RandomResizedCrop{
                                         .height = 23, .width = 41, .interpolation = filter}});
  }
  all.emplace_back(ops::Resize{7, 300, Interpolation::Lanczos});
  return all;
}

/// Four random operations on noise of a random size, down to one pixel.
std::vector<float> random_recipe(unsigned seed, data::LazyImage& image, bool is_eager) {
  static const std::vector<data::Operation> all = every_operation();
  std::mt19937 random(seed);
  const int64_t width = 1 + random() % 70;
  const int64_t height = 1 + random() % 40;
  std::vector<uint8_t> pixels(3 * width * height);
  for (uint8_t& value : pixels) value = random();
  image.open({pixels.data(), 3 * width}, width, height);
  data::Draws draws(seed);
  for (int i = 0; i < 4; ++i) {
    all[random() % all.size()].apply(image, draws);
    if (is_eager) image.pixels();
  }
  std::vector<float> out(3 * image.width() * image.height());
  image.write({.interleaved = seed % 2 == 0, .is_float = true},
              reinterpret_cast<std::byte*>(out.data()));
  return out;
}

// The sanitizers' builds have no AVX2, so this also compares the two.
TEST(ImageOps, ThePixelsNeverChangeAndAreTheSameOnEveryProcessor) {
  data::LazyImage image;
  uint64_t hash = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    for (const float value : random_recipe(seed, image, false))
      hash = hash * 1'000'003 + static_cast<uint64_t>(value);
  }
  EXPECT_EQ(hash, 15'177'795'960'830'836'352U);
}

TEST(ImageOps, PuttingWorkOffChangesNoPixel) {
  data::LazyImage used;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    data::LazyImage fresh;
    ASSERT_EQ(random_recipe(seed, used, false), random_recipe(seed, fresh, true)) << seed;
  }
}

TEST(ImageOps, ParametersThatAreOutOfRangeAreRefused) {
  EXPECT_THROW(data::Operation(ops::GaussianBlur{{2, 3}}), std::invalid_argument);
  EXPECT_THROW(data::Operation(ops::RandAugment{.magnitude = 31}), std::invalid_argument);
  EXPECT_THROW(data::Operation(ops::RandomChoice{}), std::invalid_argument);
  data::LazyImage image;
  const std::array<uint8_t, 12> pixels{};
  image.open({pixels.data(), 6}, 2, 2);
  EXPECT_THROW(image.crop({1, 1, 2, 1}), std::invalid_argument);
  image.cover({{0, 0, 1, 1}});
  EXPECT_THROW(image.flip_vertically(), std::invalid_argument);
}

}  // namespace
}  // namespace dlrt::test
