#include "images/decoder.h"

#include <algorithm>
#include <cstring>

#include "support/report.h"

namespace dlrt::data {
namespace {

/// Another decoder's image, turned and mirrored.
class Upright final : public Decoder {
 public:
  explicit Upright(std::unique_ptr<Decoder> stored) : stored_(std::move(stored)) {
    const int code = stored_->orientation();
    transposed_ = code >= 5;
    mirror_x_ = code == 2 || code == 3 || code == 7 || code == 8;
    mirror_y_ = code == 3 || code == 4 || code == 6 || code == 7;
  }

  int64_t width() const override { return transposed_ ? stored_->height() : stored_->width(); }
  int64_t height() const override { return transposed_ ? stored_->width() : stored_->height(); }
  int reduce(double most) override { return stored_->reduce(most); }

  Pixels decode(const Region& region, std::vector<uint8_t>& buffer) override {
    Region from = transposed_ ? Region{region.y, region.x, region.height, region.width} : region;
    if (mirror_x_) from.x = stored_->width() - from.x - from.width;
    if (mirror_y_) from.y = stored_->height() - from.y - from.height;
    std::vector<uint8_t> stored;
    const Pixels pixels = stored_->decode(from, stored);
    buffer.resize(3 * region.width * region.height);
    for (int64_t y = 0; y < region.height; ++y) {
      for (int64_t x = 0; x < region.width; ++x) {
        auto [column, row] = transposed_ ? std::pair(y, x) : std::pair(x, y);
        if (mirror_x_) column = from.width - 1 - column;
        if (mirror_y_) row = from.height - 1 - row;
        std::memcpy(&buffer[3 * (y * region.width + x)],
                    pixels.data + row * pixels.stride + 3 * column, 3);
      }
    }
    return {buffer.data(), 3 * region.width};
  }

 private:
  std::unique_ptr<Decoder> stored_;
  bool transposed_;
  bool mirror_x_;
  bool mirror_y_;
};

std::string_view other_content(std::string_view file) {
  if (file.empty()) return "empty";
  if (file.starts_with("GIF8")) return "a GIF image";
  if (file.starts_with("II*") || file.starts_with("MM")) return "a TIFF image";
  if (file.size() > 8 && file.substr(4).starts_with("ftyp")) return "an AVIF or HEIC image";
  if (file.starts_with("version https://git-lfs")) return "a Git LFS pointer";
  return "not a JPEG, PNG, WebP or BMP image";
}

std::unique_ptr<Decoder> open_by_content(std::string_view file) {
  if (file.starts_with("\xff\xd8\xff")) return open_jpeg(file);
  if (file.starts_with("\x89PNG")) return open_png(file);
  if (file.starts_with("RIFF") && file.size() > 8 && file.substr(8).starts_with("WEBP"))
    return open_webp(file);
  if (file.starts_with("BM")) return open_bmp(file);
  fail("it is {}. Replace it with a JPEG or a PNG.", other_content(file));
}

}  // namespace

std::unique_ptr<Decoder> open_image(std::string_view file, int64_t max_pixels, bool upright) {
  std::unique_ptr<Decoder> decoder = open_by_content(file);
  if (decoder->width() * decoder->height() > max_pixels) {
    fail("it has {} x {} pixels, but the limit is {}. Shrink it, or raise max_pixels.",
         decoder->width(), decoder->height(), max_pixels);
  }
  if (!upright || decoder->orientation() == 1) return decoder;
  return std::make_unique<Upright>(std::move(decoder));
}

std::string extension_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  std::string suffix(dot == std::string_view::npos ? "" : name.substr(dot + 1));
  for (char& letter : suffix) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return suffix;
}

FileKind kind_of(std::string_view name) {
  const std::string suffix = extension_of(name);
  const auto among = [&](std::initializer_list<std::string_view> suffixes) {
    return std::ranges::count(suffixes, suffix) > 0;
  };
  if (among({"jpg", "jpeg", "png", "webp", "bmp"})) return FileKind::Readable;
  if (among({"pgm", "ppm", "tif", "tiff"})) return FileKind::Unreadable;
  if (among({"avif", "gif", "heic", "heif", "jfif", "jp2", "jpe", "jxl", "pbm", "pnm", "tga"})) {
    return FileKind::Unlisted;
  }
  return FileKind::Other;
}

}  // namespace dlrt::data
