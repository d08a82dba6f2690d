#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>

namespace dlrt::data {

/// Random numbers that depend only on a key, and on how many have been drawn.
class Draws {
 public:
  /// `key` is usually a sample's.
  explicit Draws(uint64_t key) : key_(key) {}

  /// 64 random bits.
  uint64_t bits();
  /// A number from `low` up to `high`.
  double uniform(double low, double high);
  /// An integer from 0 to `most`, inclusive.
  int64_t up_to(int64_t most);
  /// True with that `probability`.
  bool chance(double probability) { return uniform(0, 1) < probability; }
  /// An index into `weights`, by their shares of their sum.
  size_t pick(std::span<const double> weights);

 private:
  uint64_t key_;
  uint64_t count_ = 0;
};

/// A rectangle of pixels.
struct Region {
  int64_t x = 0;       ///< Its left column.
  int64_t y = 0;       ///< Its top row.
  int64_t width = 0;   ///< In pixels.
  int64_t height = 0;  ///< In pixels.
};

/// Pillow's filters. A resize with any but `Nearest` is antialiased.
enum class Interpolation { Bilinear, Bicubic, Nearest, Lanczos };

/// An image's red, green and blue bytes: one plane after another, each row after row.
struct Planes {
  uint8_t* data = nullptr;  ///< The red plane's first byte.
  int64_t width = 0;        ///< In pixels.
  int64_t height = 0;       ///< In pixels.

  /// The pixels in a plane.
  int64_t area() const { return width * height; }
  /// The start of `channel`, which is 0, 1 or 2.
  uint8_t* plane(int64_t channel) const { return data + channel * area(); }
};

/// The new value for each value of a byte.
using Table = std::array<uint8_t, 256>;

/// Values that replace a region of the finished tensor, after any normalization.
struct Patch {
  Region region;                     ///< Inside the image.
  std::array<float, 3> value{};      ///< For each channel.
  std::array<float, 3> deviation{};  ///< Of the Gaussian noise that is added to `value`.
  uint64_t key = 0;                  ///< Decides that noise.
};

/// One sample's image on its way through a transform. For one thread.
///
/// Crops, a resize, flips and tables are only noted until the pixels are needed. So a JPEG is
/// decoded only where it is used, and tables in a row cost as much as one. A call that does not fit
/// the image throws `std::invalid_argument`.
class Image {
 public:
  virtual ~Image() = default;

  /// In pixels.
  virtual int64_t width() const = 0;
  /// In pixels.
  virtual int64_t height() const = 0;

  /// Keeps only `region`, which must lie inside the image.
  virtual void crop(const Region& region) = 0;
  /// Stretches the image to `width` x `height`, with that `interpolation`.
  virtual void resize(int64_t width, int64_t height, Interpolation interpolation) = 0;
  /// Swaps left and right.
  virtual void flip_horizontally() = 0;
  /// Swaps top and bottom.
  virtual void flip_vertically() = 0;
  /// Passes each channel through its own of the `tables`.
  virtual void map(const std::array<Table, 3>& tables) = 0;
  /// Notes a `patch`. Only other patches may follow it.
  virtual void cover(const Patch& patch) = 0;

  /// The pixels, to read or to change in place. They stay valid until the next call of the above.
  virtual Planes pixels() = 0;
  /// Gives the image new pixels of `width` x `height`, for the caller to fill. The result of
  /// `pixels` can still be read meanwhile.
  virtual Planes replace(int64_t width, int64_t height) = 0;
  /// At least `bytes` of memory, aligned for any number, until any other call but `replace`.
  virtual std::byte* scratch(size_t bytes) = 0;
};

/// One step of a transform: any of image_ops.h, or a function of your own.
///
/// Several threads call it at once. For exact resumes, it must take all its randomness from the
/// `Draws`, which are its own for each sample.
class Operation {
 public:
  /// Calls `function.validate()`, if it has that method.
  template <std::invocable<Image&, Draws&> Function>
  Operation(Function function) {  // NOLINT(google-explicit-constructor): lists are written bare.
    if constexpr (requires { function.validate(); }) function.validate();
    function_ = std::move(function);
  }

  /// Runs it on `image`. It takes one number from `draws`, however many it needs.
  void apply(Image& image, Draws& draws) const {
    Draws own(draws.bits());
    function_(image, own);
  }

 private:
  std::function<void(Image&, Draws&)> function_;
};

}  // namespace dlrt::data
