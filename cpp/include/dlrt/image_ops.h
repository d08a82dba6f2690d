#pragma once

#include <vector>

#include "dlrt/image.h"

/// torchvision's transforms, with its parameters, its defaults and its distributions, and with the
/// pixels that it gives for Pillow's images. Each is an `Operation`, which calls `validate`.
namespace dlrt::data::ops {

/// The least and the most of a value that is drawn uniformly.
using Range = std::array<double, 2>;
/// Red, green and blue.
using Colour = std::array<uint8_t, 3>;

/// Resizes to a fixed size.
struct Resize {
  int64_t height = 0;                                     ///< In pixels.
  int64_t width = 0;                                      ///< In pixels.
  Interpolation interpolation = Interpolation::Bilinear;  ///< The filter.
  void operator()(Image& image, Draws& draws) const;
};

/// Resizes, and keeps the aspect ratio.
struct ResizeShorterSide {
  int64_t size = 0;                                       ///< Of the shorter side.
  std::optional<int64_t> max_size;                        ///< Of the longer side.
  Interpolation interpolation = Interpolation::Bilinear;  ///< The filter.
  void operator()(Image& image, Draws& draws) const;
};

/// Crops a random region, and resizes it.
struct RandomResizedCrop {
  int64_t height = 224;                                   ///< In pixels.
  int64_t width = 224;                                    ///< In pixels.
  Range scale{0.08, 1};                                   ///< Of the image's area.
  Range ratio{3.0 / 4, 4.0 / 3};                          ///< Width / height.
  Interpolation interpolation = Interpolation::Bilinear;  ///< The filter.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Adds a border.
struct Pad {
  /// Where the border's pixels come from, as in NumPy.
  enum class Mode { Constant, Edge, Reflect, Symmetric };
  std::array<int64_t, 4> padding{};  ///< Left, top, right and bottom.
  Colour fill{};                     ///< For `Constant`.
  Mode mode = Mode::Constant;        ///< How to fill the border.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Crops the centre. A smaller image is padded with black.
struct CenterCrop {
  int64_t height = 0;  ///< In pixels.
  int64_t width = 0;   ///< In pixels.
  void operator()(Image& image, Draws& draws) const;
};

/// Crops at a random place.
struct RandomCrop {
  int64_t height = 0;          ///< In pixels.
  int64_t width = 0;           ///< In pixels.
  Pad pad;                     ///< Applied first.
  bool pad_if_needed = false;  ///< Whether to pad a smaller image further, and not refuse it.
  void validate() const { pad.validate(); }
  void operator()(Image& image, Draws& draws) const;
};

/// Swaps left and right.
struct RandomHorizontalFlip {
  double p = 0.5;  ///< The probability.
  void operator()(Image& image, Draws& draws) const;
};

/// Swaps top and bottom.
struct RandomVerticalFlip {
  double p = 0.5;  ///< The probability.
  void operator()(Image& image, Draws& draws) const;
};

/// Rotates, moves, scales and shears, and keeps the size.
struct RandomAffine {
  Range degrees{};                    ///< Clockwise, unlike those of torchvision's RandomRotation.
  std::array<double, 2> translate{};  ///< The most, as fractions of the width and of the height.
  Range scale{1, 1};                  ///< The factor.
  Range shear_x{};                    ///< In degrees.
  Range shear_y{};                    ///< In degrees.
  Interpolation interpolation = Interpolation::Nearest;  ///< Not `Lanczos`.
  Colour fill{};                                         ///< Where no pixel lands.
  std::optional<std::array<double, 2>> center;           ///< x and y. By default, the middle.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Changes four properties, in a random order.
struct ColorJitter {
  Range brightness{1, 1};  ///< A factor.
  Range contrast{1, 1};    ///< A factor.
  Range saturation{1, 1};  ///< A factor.
  Range hue{};             ///< A fraction of a turn, from -0.5 to 0.5.
  /// Rounds hue and saturation to bytes, as torchvision does for Pillow's images but not for
  /// tensors.
  bool rounds_hue = true;
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Puts the luminance in all three channels.
struct Grayscale {
  void operator()(Image& image, Draws& draws) const;
};

/// Blurs, with the image reflected at its edges.
struct GaussianBlur {
  std::array<int64_t, 2> kernel_size{};  ///< Odd numbers, across and down.
  Range sigma{0.1, 2};                   ///< In pixels.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Inverts the bright values.
struct Solarize {
  double threshold = 128;  ///< The least value to invert. With 0, the whole image is inverted.
  void operator()(Image& image, Draws& draws) const;
};

/// Clears the low bits of each value.
struct Posterize {
  int bits = 4;  ///< How many to keep, from 0 to 8.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Flattens each channel's histogram.
struct Equalize {
  void operator()(Image& image, Draws& draws) const;
};

/// Stretches each channel to run from 0 to 255.
struct Autocontrast {
  void operator()(Image& image, Draws& draws) const;
};

/// Sharpens or smooths.
struct AdjustSharpness {
  double factor = 2;  ///< 0 smooths, and 1 changes nothing.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Covers a random rectangle.
struct RandomErasing {
  double p = 0.5;                    ///< The probability.
  Range scale{0.02, 0.33};           ///< Of the image's area.
  Range ratio{0.3, 3.3};             ///< Height / width.
  std::array<float, 3> value{};      ///< For each channel.
  std::array<float, 3> deviation{};  ///< Of Gaussian noise that is added to `value`.
  /// Whether `value` is for the finished tensor, as a `Patch`. Otherwise it is a pixel's, there is
  /// no noise, and other operations may follow.
  bool is_last = true;
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Applies all of its operations, or none.
struct RandomApply {
  std::vector<Operation> operations;  ///< In order.
  double p = 0.5;                     ///< The probability.
  void operator()(Image& image, Draws& draws) const;
};

/// Applies one of its operations.
struct RandomChoice {
  std::vector<Operation> operations;  ///< At least one.
  std::vector<double> weights;        ///< One for each, or none for equal chances.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Applies all of its operations, in a random order.
struct RandomOrder {
  std::vector<Operation> operations;  ///< At most 64.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// What the three automatic augmentations choose from.
enum class Augmentation {
  Identity,
  ShearX,
  ShearY,
  TranslateX,
  TranslateY,
  Rotate,
  Brightness,
  Color,
  Contrast,
  Sharpness,
  Posterize,
  Solarize,
  AutoContrast,
  Equalize,
  Invert  ///< Only in `AutoAugment`.
};

/// One random augmentation, of a random strength (Müller and Hutter, 2021).
struct TrivialAugmentWide {
  int64_t num_magnitude_bins = 31;                       ///< At least 2.
  Interpolation interpolation = Interpolation::Nearest;  ///< Not `Lanczos`.
  Colour fill{};                                         ///< Where no pixel lands.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// Several random augmentations, of one strength (Cubuk and others, 2020).
struct RandAugment {
  int64_t num_ops = 2;                                   ///< How many.
  int64_t magnitude = 9;                                 ///< Below `num_magnitude_bins`.
  int64_t num_magnitude_bins = 31;                       ///< At least 2.
  Interpolation interpolation = Interpolation::Nearest;  ///< Not `Lanczos`.
  Colour fill{};                                         ///< Where no pixel lands.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

/// One of the sequences of a learned policy (Cubuk and others, 2019).
struct AutoAugment {
  /// One augmentation of a sequence.
  struct Step {
    Augmentation augmentation = Augmentation::Identity;  ///< What to do.
    double p = 1;                                        ///< The probability.
    int64_t magnitude = 0;                               ///< From 0 to 9.
  };
  std::vector<std::vector<Step>> policy;                 ///< At least one sequence.
  Interpolation interpolation = Interpolation::Nearest;  ///< Not `Lanczos`.
  Colour fill{};                                         ///< Where no pixel lands.
  void validate() const;
  void operator()(Image& image, Draws& draws) const;
};

}  // namespace dlrt::data::ops
