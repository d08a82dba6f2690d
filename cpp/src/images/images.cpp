#include "dlrt/images.h"

#include <ATen/ops/from_blob.h>

#include <cstring>
#include <mutex>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "data/order.h"
#include "images/resample.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

Canvas canvas_for(const ImageTransform& transform) {
  Canvas canvas{.interleaved = transform.channels_last,
                .is_float = transform.normalize == ImageTransform::Normalize::Host};
  for (size_t channel = 0; channel < 3; ++channel) {
    canvas.gain[channel] = static_cast<float>(1 / (255 * transform.std[channel]));
    canvas.offset[channel] = static_cast<float>(-transform.mean[channel] / transform.std[channel]);
  }
  return canvas;
}

void render(Decoder& decoder, const ImageTransform& transform, uint64_t key,
            std::vector<uint8_t>& buffer, std::byte* out) {
  Framing framing = frame(transform, decoder.width(), decoder.height(), key);
  if (transform.reduced_decode) {
    const int factor = decoder.reduce(std::min(framing.x.shrinkage(), framing.y.shrinkage()));
    for (Axis* axis : {&framing.x, &framing.y}) {
      axis->begin /= factor;
      axis->end /= factor;
    }
  }
  const Taps across = taps_for(framing.x, transform.interpolation);
  const Taps down = taps_for(framing.y, transform.interpolation);
  const Pixels pixels =
      decoder.decode({across.begin, down.begin, across.length, down.length}, buffer);
  resample(pixels, across, down, canvas_for(transform), out);
}

}  // namespace

struct Images::Impl {
  const ImageTransform& transform() const {
    if (options.transform) return *options.transform;
    throw std::invalid_argument(
        "images need a transform that gives them all the same size before they can be batched. "
        "Pass an ImageTransform.");
  }

  /// Calls `use` with the sample's decoder, or with a stand-in's if errors are skipped, and returns
  /// that image's label. The stand-in depends only on the key, so a resume picks the same.
  int64_t with_image(const Images& images, const Sample& sample, std::string& file,
                     const std::function<void(Decoder&)>& use) {
    constexpr uint64_t attempts = 100;
    const bool upright = options.transform && options.transform->exif_orientation;
    int64_t index = sample.index;
    for (uint64_t attempt = 1;; ++attempt) {
      try {
        images.load(index, file);
        use(*open_image(file, options.max_pixels, upright));
        return images.label(index);
      } catch (const std::system_error& error) {
        // Never skipped: a disk that fails now and then would make the run unrepeatable.
        fail("cannot read {}: {}", images.name(index), error.what());
      } catch (const Error& error) {
        const auto problem = [&] {
          return fmt::format("cannot read {}: {}", images.name(index), error.what());
        };
        if (!options.skip_errors) {
          fail("{} To skip unreadable files, pass on_error=\"skip\".", problem());
        }
        if (attempt == attempts) {
          fail("{} {} other images, picked at random to replace it, could not be read either.",
               problem(), attempts - 1);
        }
        const std::scoped_lock lock(mutex);
        if (reported.insert(index).second) warn("{} Another image takes its place.", problem());
      }
      index = static_cast<int64_t>(derive(~sample.key, attempt) % images.size());
    }
  }

  /// Gain and offset, each of shape [3, 1, 1]. They are kept, since making them waits for a device.
  std::pair<at::Tensor, at::Tensor> constants_on(c10::Device device) {
    const std::scoped_lock lock(mutex);
    if (!constants.contains(device)) {
      Canvas canvas = canvas_for(transform());
      const auto there = [&](std::array<float, 3>& values) {
        return at::from_blob(values.data(), {3, 1, 1}, at::kFloat)
            .to(device, at::kFloat, false, /*copy=*/true);
      };
      constants[device] = {there(canvas.gain), there(canvas.offset)};
    }
    return constants[device];
  }

  ImageOptions options;
  std::mutex mutex;
  std::unordered_set<int64_t> reported;
  std::unordered_map<c10::Device, std::pair<at::Tensor, at::Tensor>> constants;
};

Images::Images(const ImageOptions& options) : impl_(std::make_unique<Impl>()) {
  if (options.transform) options.transform->validate();
  require(options.max_pixels >= 1, "max_pixels must be at least 1, not {}", options.max_pixels);
  impl_->options = options;
}

Images::~Images() = default;

std::vector<Field> Images::fields() const {
  const ImageTransform& transform = impl_->transform();
  Field image{canvas_for(transform).is_float ? c10::kFloat : c10::kByte,
              {transform.height, transform.width}};
  image.shape.insert(transform.channels_last ? image.shape.end() : image.shape.begin(), 3);
  return {image, {c10::kLong, {}}};
}

void Images::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  const ImageTransform& transform = impl_->transform();
  const size_t bytes = 3 * transform.height * transform.width * c10::elementSize(fields()[0].dtype);
  std::string file;
  std::vector<uint8_t> buffer;
  for (size_t i = 0; i < samples.size(); ++i) {
    const int64_t label = impl_->with_image(*this, samples[i], file, [&](Decoder& decoder) {
      render(decoder, transform, samples[i].key, buffer, buffers[0] + i * bytes);
    });
    std::memcpy(buffers[1] + i * sizeof(label), &label, sizeof(label));
  }
}

void Images::finish(std::vector<at::Tensor>& batch) const {
  const ImageTransform& transform = impl_->transform();
  at::Tensor& images = batch.front();
  if (transform.channels_last) images = images.permute({0, 3, 1, 2});
  if (transform.normalize != ImageTransform::Normalize::Device) return;
  const auto [gain, offset] = impl_->constants_on(images.device());
  images = images.mul(gain).add_(offset);
}

std::pair<at::Tensor, int64_t> Images::whole(const Sample& sample) const {
  std::string file;
  std::vector<uint8_t> buffer;
  at::Tensor image;
  const int64_t label = impl_->with_image(*this, sample, file, [&](Decoder& decoder) {
    const Region all{0, 0, decoder.width(), decoder.height()};
    const Pixels pixels = decoder.decode(all, buffer);
    image =
        at::from_blob(buffer.data(), {3, all.height, all.width}, {1, pixels.stride, 3}, at::kByte)
            .clone(c10::MemoryFormat::Contiguous);
  });
  return {image, label};
}

}  // namespace dlrt::data
