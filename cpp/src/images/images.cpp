#include "dlrt/images.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/FunctionRef.h>

#include <cstring>
#include <map>
#include <mutex>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "data/order.h"
#include "images/lazy_image.h"
#include "images/transform.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// Memory that the samples of a batch use in turn.
struct Workspace {
  std::string file;
  std::vector<uint8_t> decoded;
  LazyImage image;
};

Field field_of(const ImageTransform& transform, int64_t width, int64_t height) {
  Field image{canvas_for(transform).is_float ? c10::kFloat : c10::kByte, {height, width}};
  image.shape.insert(transform.channels_last ? image.shape.end() : image.shape.begin(),
                     transform.channels);
  return image;
}

}  // namespace

struct Images::Impl {
  void require_transform() const {
    require(!views.empty(),
            "images need a transform that gives them all the same size before they can be batched. "
            "Pass an ImageTransform, or a torchvision recipe.");
  }

  /// Calls `finish` with each view's number, while the workspace's image is that view.
  void render(Decoder& decoder, uint64_t key, Workspace& work,
              c10::function_ref<void(size_t)> finish) const {
    Pixels whole;
    if (views.size() > 1)
      whole = decoder.decode({0, 0, decoder.width(), decoder.height()}, work.decoded);
    for (size_t view = 0; view < views.size(); ++view) {
      if (views.size() > 1) {
        work.image.open(whole, decoder.width(), decoder.height());
      } else {
        work.image.open(decoder, views[view].reduced_decode);
      }
      apply_transform(views[view], view == 0 ? key : derive(mix(key), view), work.image);
      finish(view);
    }
  }

  /// Calls `use` with the sample's decoder, or with a stand-in's if errors are skipped, and returns
  /// that image's label. The stand-in depends only on the key, so a resume picks the same.
  int64_t with_image(const Images& images, const Sample& sample, std::string& file,
                     c10::function_ref<void(Decoder&)> use) {
    constexpr uint64_t attempts = 100;
    const bool upright = options.transform && options.transform->exif_orientation;
    int64_t index = sample.index;
    for (uint64_t attempt = 1;; ++attempt) {
      try {
        images.load(index, file);
        use(*open_image(file, options.max_pixels, upright));
        return images.label(index);
      } catch (const Unavailable&) {
        throw;
      } catch (const std::invalid_argument& error) {
        fail<std::invalid_argument>("cannot transform {}: {}", images.name(index), error.what());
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

  /// Gain and offset, each of shape [channels, 1, 1]. They are kept, since making them waits for a
  /// device.
  std::pair<at::Tensor, at::Tensor> constants_on(c10::Device device, size_t view) {
    const std::scoped_lock lock(mutex);
    auto& known = constants[device][view];
    if (!known.first.defined()) {
      Canvas canvas = canvas_for(views[view]);
      const auto there = [&](std::array<float, 3>& values) {
        return at::from_blob(values.data(), {canvas.channels, 1, 1}, at::kFloat)
            .to(device, at::kFloat, false, /*copy=*/true);
      };
      known = {there(canvas.gain), there(canvas.offset)};
    }
    return known;
  }

  ImageOptions options;
  std::vector<ImageTransform> views;
  std::mutex mutex;
  std::unordered_set<int64_t> reported;
  std::unordered_map<c10::Device, std::map<size_t, std::pair<at::Tensor, at::Tensor>>> constants;
};

Images::Images(const ImageOptions& options) : impl_(std::make_unique<Impl>()) {
  require(options.transform || options.more_views.empty(), "more_views needs a transform");
  require(options.max_pixels >= 1, "max_pixels must be at least 1, not {}", options.max_pixels);
  impl_->options = options;
  impl_->views = options.more_views;
  if (options.transform) impl_->views.insert(impl_->views.begin(), *options.transform);
  for (const ImageTransform& view : impl_->views) view.validate();
}

Images::~Images() = default;

std::vector<Field> Images::fields() const {
  impl_->require_transform();
  std::vector<Field> fields;
  for (const ImageTransform& view : impl_->views)
    fields.push_back(field_of(view, view.width, view.height));
  fields.push_back({c10::kLong, {}});
  return fields;
}

void Images::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  impl_->require_transform();
  Workspace work;
  gather(samples);
  for (size_t i = 0; i < samples.size(); ++i) {
    const auto write = [&](size_t view) {
      const ImageTransform& transform = impl_->views[view];
      require(work.image.width() == transform.width && work.image.height() == transform.height,
              "its operations give {} x {} pixels, but the transform's size is {} x {}",
              work.image.width(), work.image.height(), transform.width, transform.height);
      const Canvas canvas = canvas_for(transform);
      const size_t values = transform.channels * transform.height * transform.width;
      work.image.write(canvas, buffers[view] + i * values * (canvas.is_float ? sizeof(float) : 1));
    };
    const auto render = [&](Decoder& decoder) {
      impl_->render(decoder, samples[i].key, work, write);
    };
    const int64_t label = impl_->with_image(*this, samples[i], work.file, render);
    std::memcpy(buffers.back() + i * sizeof(label), &label, sizeof(label));
  }
}

void Images::finish(std::vector<at::Tensor>& batch) const {
  for (size_t view = 0; view < impl_->views.size(); ++view) {
    at::Tensor& images = batch.at(view);
    if (impl_->views[view].channels_last) images = images.permute({0, 3, 1, 2});
    if (impl_->views[view].normalize != ImageTransform::Normalize::Device) continue;
    const auto [gain, offset] = impl_->constants_on(images.device(), view);
    images = images.mul(gain).add_(offset);
  }
}

std::pair<std::vector<at::Tensor>, int64_t> Images::views(const Sample& sample) const {
  impl_->require_transform();
  Workspace work;
  std::vector<at::Tensor> images(impl_->views.size());
  const auto write = [&](size_t view) {
    const Field field = field_of(impl_->views[view], work.image.width(), work.image.height());
    images[view] = at::empty(field.shape, field.dtype).unsqueeze_(0);
    work.image.write(canvas_for(impl_->views[view]),
                     static_cast<std::byte*>(images[view].mutable_data_ptr()));
  };
  const int64_t label = impl_->with_image(*this, sample, work.file, [&](Decoder& decoder) {
    impl_->render(decoder, sample.key, work, write);
  });
  finish(images);
  for (at::Tensor& image : images) image = image.squeeze(0);
  return {images, label};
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
