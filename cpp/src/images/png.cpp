#include <png.h>

#include <algorithm>
#include <cstring>

#include "images/decoder.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

class PngDecoder final : public Decoder {
 public:
  PngDecoder()
      : png_(png_create_read_struct(
            PNG_LIBPNG_VER_STRING, nullptr,
            [](png_structp /*png*/, const char* why) {
              fail("libpng says \"{}\". Save it again, or remove it.", why);
            },
            [](png_structp /*png*/, const char* /*warning*/) {})),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) throw std::bad_alloc();
  }
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  void read_header(std::string_view file) {
    unread_ = file;
    png_set_read_fn(png_, &unread_, [](png_structp png, png_bytep into, size_t bytes) {
      auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(png));
      if (bytes > unread.size()) fail("it is truncated. Copy it again, or remove it.");
      std::memcpy(into, unread.data(), bytes);
      unread.remove_prefix(bytes);
    });
    // Colour profiles, gamma and text are ignored, as Pillow's conversion does.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png_, info_);
  }

  int64_t width() const override { return png_get_image_width(png_, info_); }
  int64_t height() const override { return png_get_image_height(png_, info_); }

  /// All of it is decoded, so that damage does not show or hide by the luck of the crop.
  Pixels decode(const Region& region, std::vector<uint8_t>& buffer) override {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);

    const int64_t stride = 3 * width();
    buffer.resize(std::max<size_t>(buffer.size(), stride * height()));
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t y = 0; y < height(); ++y) png_read_row(png_, &buffer[y * stride], nullptr);
    }
    return {&buffer[region.y * stride + 3 * region.x], stride};
  }

 private:
  png_structp png_;
  png_infop info_;
  std::string_view unread_;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::string_view file) {
  auto decoder = std::make_unique<PngDecoder>();
  decoder->read_header(file);
  return decoder;
}

}  // namespace dlrt::data
