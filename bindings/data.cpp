#include "bindings.h"
#include "data/batch_transfer.h"
#include "dlrt/images.h"
#include "dlrt/tokens.h"

namespace dlrt::bindings {
namespace {

using data::ImageTransform;
using Paths = std::vector<std::filesystem::path>;

/// A constructor that may read many files.
template <class Source, class... Args>
auto opening() {
  return py::init(
      [](const Args&... args) { return run([&] { return std::make_shared<Source>(args...); }); });
}

void bind_images(py::module_& module) {
  py::class_<ImageTransform>(module, "ImageTransform")
      .def(
          py::init([](int64_t height, int64_t width, std::optional<int64_t> resize,
                      std::array<double, 2> scale, std::array<double, 2> ratio, double flip,
                      int interpolation, std::array<double, 3> mean, std::array<double, 3> std,
                      int normalize, bool channels_last, bool exif_orientation, bool reduced_decode,
                      std::optional<std::vector<data::Operation>> operations, int64_t channels) {
            const ImageTransform transform{
                height,
                width,
                resize,
                scale,
                ratio,
                flip,
                static_cast<ImageTransform::Interpolation>(interpolation),
                mean,
                std,
                static_cast<ImageTransform::Normalize>(normalize),
                channels_last,
                exif_orientation,
                reduced_decode,
                /*crops=*/!operations,
                std::move(operations).value_or(std::vector<data::Operation>()),
                channels};
            transform.validate();
            return transform;
          }));
  py::class_<data::ImageOptions>(module, "ImageOptions")
      .def(py::init<std::optional<ImageTransform>, bool, int64_t, std::vector<ImageTransform>,
                    data::StreamOptions>());

  using data::Images;
  py::class_<Images, data::Source, std::shared_ptr<Images>>(module, "Images")
      .def("whole", [](const Images& self, int64_t index,
                       uint64_t key) { return run([&] { return self.whole({index, key}); }); })
      .def("views", [](const Images& self, int64_t index,
                       uint64_t key) { return run([&] { return self.views({index, key}); }); })
      .def("label", &Images::label, py::call_guard<py::gil_scoped_release>())
      .def("name", [](const Images& self, int64_t index) { return py::bytes(self.name(index)); });
  py::class_<data::ImageFolder, Images, std::shared_ptr<data::ImageFolder>>(module, "ImageFolder")
      .def(opening<data::ImageFolder, std::filesystem::path, data::ImageOptions, bool>())
      .def("classes", [](const data::ImageFolder& self) { return as_bytes(self.classes()); });
  py::class_<data::ImageShards, Images, std::shared_ptr<data::ImageShards>>(module, "ImageShards")
      .def(opening<data::ImageShards, Paths, data::ImageOptions>());
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<data::StreamOptions>(module, "StreamOptions")
      .def(py::init<std::optional<std::filesystem::path>, std::optional<int64_t>,
                    std::optional<std::string>>());
  py::class_<data::TokenOptions>(module, "TokenOptions")
      .def(py::init<std::optional<int64_t>, data::StreamOptions>());
  py::class_<data::Source, std::shared_ptr<data::Source>>(module, "Source")
      .def("size", &data::Source::size)
      .def("locations", [](const data::Source& self) { return as_bytes(self.locations()); })
      .def("gather",
           [](const data::Source& self, const std::vector<int64_t>& indices) {
             std::vector<data::Sample> samples(indices.size());
             for (size_t i = 0; i < indices.size(); ++i) samples[i].index = indices[i];
             run([&] { self.gather(samples); });
           })
      .def("has_own_order", [](const data::Source& self) { return !self.layout().parts.empty(); })
      .def("finish",
           [](const data::Source& self, Batch batch) {
             run([&] { self.finish(batch); });
             return batch;
           })
      .def("batch_of_one", [](const data::Source& self, int64_t index, uint64_t key) {
        return run(
            [&] { return BatchTransfer({}).read(self, std::array{data::Sample{index, key}}); });
      });

  py::class_<data::Tensors, data::Source, std::shared_ptr<data::Tensors>>(module, "Tensors")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("tensors", &data::Tensors::tensors);
  py::class_<data::Tokens, data::Source, std::shared_ptr<data::Tokens>>(module, "Tokens")
      .def(opening<data::Tokens, Paths, int64_t, std::optional<c10::ScalarType>,
                   data::TokenOptions>());
  bind_images(module);
}

}  // namespace dlrt::bindings
