#include <algorithm>
#include <array>
#include <cstdio>

// clang-format off: these two need <cstdio>, and this order.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "images/decoder.h"
#include "images/jpeg_scan.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// Before 2.1, libjpeg-turbo's cropping and skipping gave wrong pixels for some files.
constexpr bool decodes_in_part = LIBJPEG_TURBO_VERSION_NUMBER >= 2'001'000;

/// The orientation in the TIFF structure that EXIF data is.
int exif_orientation(std::string_view tiff) {
  const auto number = [&](size_t at, size_t bytes) {
    uint32_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + 12 * i;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == 4 ? 4 : 2);
    if (number(entry, 2) == 0x112 && value >= 1 && value <= 8) return static_cast<int>(value);
  }
  return 1;
}

/// In place. Like Pillow, it takes each ink to be stored inverted, as Adobe does.
void cmyk_to_rgb(uint8_t* row, size_t pixels) {
  for (size_t x = 0; x < pixels; ++x) {
    const int light = row[4 * x + 3];
    for (size_t channel = 0; channel < 3; ++channel) {
      const int product = (255 - row[4 * x + channel]) * light + 128;
      row[3 * x + channel] = static_cast<uint8_t>(light - ((product + (product >> 8)) >> 8));
    }
  }
}

class JpegDecoder final : public Decoder {
 public:
  JpegDecoder() {
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = [](j_common_ptr info) {
      std::array<char, JMSG_LENGTH_MAX> text{};
      info->err->format_message(info, text.data());
      fail("libjpeg says \"{}\". Save it again as an 8-bit JPEG, or remove it.", text.data());
    };
    // Like Pillow, it puts up with the damage that libjpeg can go on from, but not with an early
    // end.
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      auto& self = *static_cast<JpegDecoder*>(info->client_data);
      self.ran_out_ = self.ran_out_ || info->err->msg_code == JWRN_JPEG_EOF;
      const bool is_simple = !self.in_several_scans_ && self.info_.arith_code == FALSE;
      if (self.ran_out_ && (!is_simple || info->err->msg_code == JWRN_HIT_MARKER)) {
        fail("it is truncated. Copy it again, or remove it.");
      }
    };
    info_.client_data = this;
    jpeg_create_decompress(&info_);
  }
  ~JpegDecoder() override { jpeg_destroy_decompress(&info_); }

  void read_header(std::string_view file) {
    jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info_, TRUE);
    in_several_scans_ = jpeg_has_multiple_scans(&info_) != FALSE;
    info_.out_color_space = info_.num_components == 4 ? JCS_CMYK : JCS_RGB;
    jpeg_calc_output_dimensions(&info_);
    file_ = file;
    scans_ = file.substr(file.size() - info_.src->bytes_in_buffer);
    has_end_ = scans_.rfind("\xff\xd9") != std::string_view::npos;
  }

  int64_t width() const override { return info_.output_width; }
  int64_t height() const override { return info_.output_height; }

  int orientation() const override {
    constexpr std::string_view exif("Exif\0\0", 6);
    for (const auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(exif)) return exif_orientation(data.substr(exif.size()));
    }
    return 1;
  }

  int reduce(double most) override {
    info_.scale_num = 1;
    info_.scale_denom = most >= 8 ? 8 : most >= 4 ? 4 : most >= 2 ? 2 : 1;
    jpeg_calc_output_dimensions(&info_);
    return static_cast<int>(info_.scale_denom);
  }

  Pixels decode(const Region& region, std::vector<uint8_t>& buffer) override {
    try {
      return read_rows(region, buffer, /*is_quick=*/true);
    } catch (const BaselineScan::Damaged&) {
      const unsigned reduction = info_.scale_denom;
      jpeg_abort_decompress(&info_);
      read_header(file_);
      reduce(reduction);
      return read_rows(region, buffer, /*is_quick=*/false);
    }
  }

 private:
  Pixels read_rows(const Region& region, std::vector<uint8_t>& buffer, bool is_quick) {
    jpeg_start_decompress(&info_);
    JDIMENSION left = 0;
    JDIMENSION columns = info_.output_width;
    if constexpr (decodes_in_part) {
      // libjpeg treats a crop's edge as the image's when it smooths subsampled colour.
      const int64_t margin = info_.max_h_samp_factor > 1 ? 2 * info_.max_h_samp_factor : 0;
      left = static_cast<JDIMENSION>(std::max<int64_t>(region.x - margin, 0));
      columns = static_cast<JDIMENSION>(std::min(region.x + region.width + margin, width())) - left;
      jpeg_crop_scanline(&info_, &left, &columns);
    }
    if (is_quick) BaselineScan::take_over(info_, scans_, left, columns);
    if constexpr (decodes_in_part) jpeg_skip_scanlines(&info_, static_cast<JDIMENSION>(region.y));

    const int64_t stride = int64_t{columns} * info_.output_components;
    // With a spare row. The buffer only grows, since growing clears it.
    buffer.resize(std::max<size_t>(buffer.size(), stride * (region.height + 1)));
    uint8_t* spare = &buffer[region.height * stride];
    while (info_.output_scanline < region.y) jpeg_read_scanlines(&info_, &spare, 1);
    for (int64_t y = 0; y < region.height; ++y) {
      uint8_t* row = &buffer[y * stride];
      jpeg_read_scanlines(&info_, &row, 1);
      if (info_.out_color_space == JCS_CMYK) cmyk_to_rgb(row, columns);
    }
    // The rows below are never decoded, unless the file may be cut short. That must not show or
    // hide by the luck of the crop.
    while (!has_end_ && info_.output_scanline < info_.output_height) {
      jpeg_read_scanlines(&info_, &spare, 1);
    }
    return {buffer.data() + 3 * (region.x - left), stride};
  }

  std::string_view file_;
  std::string_view scans_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct info_{};
  bool in_several_scans_ = true;
  bool has_end_ = false;
  bool ran_out_ = false;
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::string_view file) {
  auto decoder = std::make_unique<JpegDecoder>();
  decoder->read_header(file);
  return decoder;
}

}  // namespace dlrt::data
