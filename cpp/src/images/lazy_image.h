#pragma once

#include "images/geometry.h"
#include "images/layout.h"

namespace dlrt::data {

/// The `Image` that a transform works on. It keeps its memory from one sample to the next.
class LazyImage final : public Image {
 public:
  /// Starts on a file that is yet to be decoded. With `reduces`, that may be done at a smaller
  /// size.
  void open(Decoder& decoder, bool reduces);
  /// Starts on pixels that outlive the work.
  void open(const Pixels& pixels, int64_t width, int64_t height);
  /// Ends the work.
  void write(const Canvas& canvas, std::byte* out);

  int64_t width() const override { return x_.count; }
  int64_t height() const override { return y_.count; }
  void crop(const Region& region) override;
  void resize(int64_t width, int64_t height, Interpolation interpolation) override;
  void flip_horizontally() override;
  void flip_vertically() override;
  void map(const std::array<Table, 3>& tables) override;
  void cover(const Patch& patch) override;
  Planes pixels() override;
  Planes replace(int64_t width, int64_t height) override;
  std::byte* scratch(size_t bytes) override;

 private:
  void start(int64_t width, int64_t height);
  void require_no_patch() const;
  void require_size(int64_t width, int64_t height) const;
  void require_inside(const Region& region) const;
  /// Does the crops, the resize and the flips that have been noted.
  void settle_geometry();
  /// The source's pixels from the corner of `region` on.
  Pixels interleaved(const Region& region);

  // The source is the first of these three that is set.
  Decoder* decoder_ = nullptr;
  Pixels shared_;
  Planes planes_;

  // What is yet to be done to it.
  bool reduces_ = false;
  Axis x_;
  Axis y_;
  std::optional<Interpolation> resize_;
  std::optional<std::array<Table, 3>> tables_;
  std::vector<Patch> patches_;

  std::vector<uint8_t> decoded_;
  std::vector<uint8_t> front_;
  std::vector<uint8_t> back_;
  std::vector<std::byte> scratch_;
  Taps across_;
  Taps down_;
};

}  // namespace dlrt::data
