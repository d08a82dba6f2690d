#include "images/lazy_image.h"

#include <algorithm>
#include <memory>

#include "images/resample.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr int64_t most_pixels = int64_t{1} << 32;

/// A buffer only grows, since growing clears it.
template <class Byte>
Byte* with_room(std::vector<Byte>& buffer, size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return buffer.data();
}

}  // namespace

void LazyImage::start(int64_t width, int64_t height) {
  decoder_ = nullptr;
  shared_ = {};
  x_ = Axis::whole(width);
  y_ = Axis::whole(height);
  resize_.reset();
}

void LazyImage::open(Decoder& decoder, bool reduces) {
  open({}, decoder.width(), decoder.height());
  decoder_ = &decoder;
  reduces_ = reduces;
}

void LazyImage::open(const Pixels& pixels, int64_t width, int64_t height) {
  start(width, height);
  shared_ = pixels;
  tables_.reset();
  patches_.clear();
}

void LazyImage::require_no_patch() const {
  require(patches_.empty(), "erasing with values of the finished tensor must come last");
}

void LazyImage::require_inside(const Region& region) const {
  require(std::min({region.x, region.y, region.width, region.height}) >= 0 &&
              region.width <= width() - region.x && region.height <= height() - region.y,
          "a region of {} x {} at ({}, {}) does not fit in an image of {} x {}", region.width,
          region.height, region.x, region.y, width(), height());
}

void LazyImage::crop(const Region& region) {
  require_no_patch();
  require_inside(region);
  require(region.width > 0 && region.height > 0, "a crop cannot be empty");
  x_.keep(region.x, region.width);
  y_.keep(region.y, region.height);
}

void LazyImage::resize(int64_t width, int64_t height, Interpolation interpolation) {
  require_no_patch();
  require(std::min(width, height) >= 1, "cannot resize an image to {} x {}", width, height);
  // A flip changes which of two equally near pixels is taken.
  const bool is_flipped = x_.reversed || y_.reversed;
  if (resize_ || tables_ || (is_flipped && interpolation == Interpolation::Nearest)) pixels();
  x_.stretch(width);
  y_.stretch(height);
  resize_ = interpolation;
}

void LazyImage::flip_horizontally() {
  require_no_patch();
  x_.reversed = !x_.reversed;
}

void LazyImage::flip_vertically() {
  require_no_patch();
  y_.reversed = !y_.reversed;
}

void LazyImage::map(const std::array<Table, 3>& tables) {
  require_no_patch();
  if (!tables_) {
    tables_ = tables;
    return;
  }
  for (size_t channel = 0; channel < 3; ++channel) {
    for (uint8_t& value : (*tables_)[channel]) value = tables[channel][value];
  }
}

void LazyImage::cover(const Patch& patch) {
  require_inside(patch.region);
  patches_.push_back(patch);
}

Planes LazyImage::pixels() {
  require_no_patch();
  settle_geometry();
  if (tables_) apply_tables(planes_, *tables_);
  tables_.reset();
  return planes_;
}

void LazyImage::require_size(int64_t width, int64_t height) const {
  require(std::min(width, height) >= 1 && width <= most_pixels / height,
          "the transform would make an image of {} x {}, but the limit is {} pixels", width, height,
          most_pixels);
}

Planes LazyImage::replace(int64_t width, int64_t height) {
  require_size(width, height);
  std::swap(front_, back_);
  planes_ = {with_room(front_, 3 * width * height), width, height};
  start(width, height);
  tables_.reset();
  return planes_;
}

std::byte* LazyImage::scratch(size_t bytes) {
  constexpr size_t cache_line = 64;
  size_t room = bytes + cache_line;
  void* start = with_room(scratch_, room);
  return static_cast<std::byte*>(std::align(cache_line, bytes, start, room));
}

Pixels LazyImage::interleaved(const Region& region) {
  if (decoder_ != nullptr) return decoder_->decode(region, decoded_);
  Pixels all = shared_;
  if (all.data == nullptr) {
    join_channels(planes_, with_room(decoded_, 3 * planes_.area()));
    all = {decoded_.data(), 3 * planes_.width};
  }
  return {all.data + region.y * all.stride + 3 * region.x, all.stride};
}

void LazyImage::settle_geometry() {
  Axis x = x_;
  Axis y = y_;
  const auto tables = tables_;
  if (resize_) {
    if (decoder_ != nullptr && reduces_) {
      const int factor = decoder_->reduce(std::min(x.shrinkage(), y.shrinkage()));
      for (double* place : {&x.begin, &x.end, &y.begin, &y.end}) *place /= factor;
    }
    require_size(x.count, y.count);
    find_taps(x, *resize_, across_);
    find_taps(y, *resize_, down_);
    const Pixels source = interleaved({across_.begin, down_.begin, across_.length, down_.length});
    auto* work = reinterpret_cast<float*>(scratch(resampling_floats(across_) * sizeof(float)));
    resample(source, across_, down_, work, replace(x.count, y.count));
  } else {
    if (decoder_ != nullptr || shared_.data != nullptr) {
      const Pixels source = interleaved({x.first, y.first, x.count, y.count});
      split_channels(source, replace(x.count, y.count));
      x.first = y.first = 0;
    }
    if (x.reversed || y.reversed || x.count * y.count != planes_.area()) {
      const Planes from = planes_;
      copy_window(from, x.first, y.first, x.reversed, y.reversed, replace(x.count, y.count));
    }
  }
  tables_ = tables;
}

void LazyImage::write(const Canvas& canvas, std::byte* out) {
  settle_geometry();
  paint(planes_, tables_ ? &*tables_ : nullptr, canvas, out);
  for (const Patch& patch : patches_) {
    require_inside(patch.region);  // A later operation may have replaced the image.
    paint_patch(patch, width(), height(), canvas, out);
  }
}

}  // namespace dlrt::data
