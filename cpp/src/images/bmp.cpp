#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "images/decoder.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// Windows' and OS/2's bitmaps of 1 to 32 bits, with a palette, bit fields or run lengths.
class BmpDecoder final : public Decoder {
 public:
  explicit BmpDecoder(std::string_view file) : file_(file) {
    constexpr size_t info = 14;
    const uint32_t header = number(info, 4);
    const bool is_os2 = header == 12;
    if (!is_os2 && (header < 40 || header > 124)) refuse("has a header of an unknown kind");
    width_ = static_cast<int32_t>(is_os2 ? number(18, 2) : number(18, 4));
    height_ = static_cast<int32_t>(is_os2 ? number(20, 2) : number(22, 4));
    is_top_down_ = height_ < 0;
    height_ = std::abs(height_);
    bits_ = number(is_os2 ? 24 : 28, 2);
    coding_ = is_os2 ? Coding::Plain : static_cast<Coding>(std::min(number(30, 4), 4U));
    if (width_ <= 0 || height_ == 0) refuse("has no pixels");
    if (!has_known_coding()) refuse("uses an encoding that dlrt does not support");

    if (bits_ == 16) masks_ = {0x7c00, 0x3e0, 0x1f};
    if (coding_ == Coding::BitFields) masks_ = {number(54, 4), number(58, 4), number(62, 4)};
    data_ = number(10, 4);
    if (bits_ > 8) return;
    const size_t entry = is_os2 ? 3 : 4;
    const uint32_t listed = is_os2 ? 0 : number(46, 4);
    const size_t colours = std::min<size_t>(listed != 0 ? listed : 1U << bits_, palette_.size());
    for (size_t i = 0; i < colours; ++i) palette_[i] = number(info + header + i * entry, 3);
    // Some writers leave the palette out of the offset.
    if (data_ == info + header) data_ += colours * entry;
  }

  int64_t width() const override { return width_; }
  int64_t height() const override { return height_; }

  Pixels decode(const Region& region, std::vector<uint8_t>& buffer) override {
    const bool has_runs = coding_ == Coding::Runs8 || coding_ == Coding::Runs4;
    const std::string indices = has_runs ? expand_runs() : "";
    const int64_t bits = has_runs ? 8 : bits_;
    const int64_t stride = has_runs ? width_ : (width_ * bits + 31) / 32 * 4;
    const std::string_view rows =
        has_runs ? indices : bytes(data_, (height_ - 1) * stride + (width_ * bits + 7) / 8);
    buffer.resize(std::max<size_t>(buffer.size(), 3 * region.width * region.height));
    uint8_t* out = buffer.data();
    for (int64_t y = region.y; y < region.y + region.height; ++y) {
      const char* row = &rows[(is_top_down_ ? y : height_ - 1 - y) * stride];
      for (int64_t x = region.x; x < region.x + region.width; ++x) {
        const uint32_t pixel = pixel_at(row, x, bits);
        for (const uint32_t mask : masks_) *out++ = channel(pixel, mask);
      }
    }
    return {buffer.data(), 3 * region.width};
  }

 private:
  enum class Coding { Plain, Runs8, Runs4, BitFields, Other };

  [[noreturn]] static void refuse(std::string_view why) {
    fail("it is a BMP image that {}. Save it again, or remove it.", why);
  }

  bool has_known_coding() const {
    if (coding_ == Coding::Runs8 || coding_ == Coding::Runs4)
      return bits_ == (coding_ == Coding::Runs8 ? 8U : 4U);
    const bool is_direct = bits_ == 16 || bits_ == 24 || bits_ == 32;
    if (coding_ == Coding::BitFields) return is_direct;
    return coding_ == Coding::Plain && (is_direct || (bits_ <= 8 && std::has_single_bit(bits_)));
  }

  std::string_view bytes(size_t offset, size_t count) const {
    if (offset > file_.size() || count > file_.size() - offset)
      fail("it is truncated. Copy it again, or remove it.");
    return file_.substr(offset, count);
  }

  uint32_t number(size_t offset, size_t size) const {
    uint32_t value = 0;
    std::memcpy(&value, bytes(offset, size).data(), size);
    return value;
  }

  uint32_t pixel_at(const char* row, int64_t x, int64_t bits) const {
    const auto* first = reinterpret_cast<const uint8_t*>(row) + x * bits / 8;
    if (bits <= 8) return palette_[(*first >> (8 - bits - x * bits % 8)) & ((1U << bits) - 1)];
    uint32_t pixel = 0;
    for (int64_t i = 0; i < bits / 8; ++i) pixel |= uint32_t{first[i]} << (8 * i);
    return pixel;
  }

  static uint8_t channel(uint32_t pixel, uint32_t mask) {
    if (mask == 0) return 0;
    const uint64_t value = (pixel & mask) >> std::countr_zero(mask);
    const uint64_t most = mask >> std::countr_zero(mask);
    return most == 255 ? value : value * 255 / most;
  }

  /// A byte for each pixel, in the file's order of rows. What the runs skip has colour 0.
  std::string expand_runs() const {
    std::string indices(width_ * height_, '\0');
    int64_t x = 0;
    int64_t y = 0;
    const auto put = [&](uint32_t byte, uint32_t nth) {
      const uint32_t index =
          coding_ == Coding::Runs8 ? byte : (byte >> (nth % 2 == 0 ? 4 : 0)) & 15;
      if (x < width_) indices[y * width_ + x++] = static_cast<char>(index);
    };
    for (size_t at = data_; y < height_ && !(y == height_ - 1 && x >= width_);) {
      const uint32_t count = number(at, 1);
      const uint32_t code = number(at + 1, 1);
      at += 2;
      if (count > 0) {
        for (uint32_t i = 0; i < count; ++i) put(code, i);
      } else if (code == 0) {
        x = 0;
        ++y;
      } else if (code == 1) {
        break;
      } else if (code == 2) {
        x += number(at, 1);
        y += number(at + 1, 1);
        at += 2;
      } else {
        for (uint32_t i = 0; i < code; ++i) put(number(at + i * bits_ / 8, 1), i);
        at += (size_t{code} * bits_ + 15) / 16 * 2;
      }
    }
    return indices;
  }

  std::string_view file_;
  int64_t width_ = 0;
  int64_t height_ = 0;
  bool is_top_down_ = false;
  uint32_t bits_ = 0;
  Coding coding_ = Coding::Plain;
  size_t data_ = 0;
  std::array<uint32_t, 3> masks_{0xff'0000, 0xff00, 0xff};  ///< Red, green and blue.
  std::array<uint32_t, 256> palette_{};
};

}  // namespace

std::unique_ptr<Decoder> open_bmp(std::string_view file) {
  return std::make_unique<BmpDecoder>(file);
}

}  // namespace dlrt::data
