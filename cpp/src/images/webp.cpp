#include <webp/decode.h>
#include <webp/demux.h>

#include <cstring>

#include "images/decoder.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

class WebpDecoder final : public Decoder {
 public:
  explicit WebpDecoder(std::string_view file)
      : file_{reinterpret_cast<const uint8_t*>(file.data()), file.size()} {
    if (WebPGetFeatures(file_.bytes, file_.size, &features_) != VP8_STATUS_OK) refuse();
  }

  int64_t width() const override { return features_.width; }
  int64_t height() const override { return features_.height; }

  /// All of it is decoded, since libwebp's own crop smooths the colours at its edges otherwise.
  Pixels decode(const Region& region, std::vector<uint8_t>& buffer) override {
    const int stride = 3 * features_.width;
    buffer.resize(std::max<size_t>(buffer.size(), stride * height()));
    if (features_.has_animation != 0) {
      decode_first_frame(buffer.data());
    } else if (WebPDecodeRGBInto(file_.bytes, file_.size, buffer.data(), buffer.size(), stride) ==
               nullptr) {
      refuse();
    }
    return {&buffer[region.y * stride + 3 * region.x], stride};
  }

 private:
  [[noreturn]] static void refuse() {
    fail("it is a WebP image that is damaged or truncated. Copy it again, or remove it.");
  }

  void decode_first_frame(uint8_t* rgb) const {
    const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> frames(
        WebPAnimDecoderNew(&file_, nullptr), WebPAnimDecoderDelete);
    uint8_t* rgba = nullptr;
    int time = 0;
    if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &time) == 0) refuse();
    for (int64_t i = 0; i < width() * height(); ++i) std::memcpy(rgb + 3 * i, rgba + 4 * i, 3);
  }

  WebPData file_;
  WebPBitstreamFeatures features_{};
};

}  // namespace

std::unique_ptr<Decoder> open_webp(std::string_view file) {
  return std::make_unique<WebpDecoder>(file);
}

}  // namespace dlrt::data
