#include "dlrt/image_ops.h"

#include "bindings.h"
#include "dlrt/mixing.h"

namespace dlrt::bindings {
namespace {

using data::Operation;
using Filter = data::Interpolation;
using Operations = std::vector<Operation>;

/// A function that takes the fields of `Op` in order.
template <class Op, class... Fields>
void define(py::module_& module, const char* name) {
  module.def(name, [](Fields... fields) { return Operation(Op{std::move(fields)...}); });
}

}  // namespace

void bind_image_ops(py::module_& module) {
  using namespace data::ops;
  using Floats = std::array<float, 3>;
  using Sides = std::array<int64_t, 4>;
  using Step = std::tuple<int, double, int64_t>;

  const py::class_<Operation> operation(module, "Operation");
  py::enum_<Filter>(module, "Interpolation")
      .value("bilinear", Filter::Bilinear)
      .value("bicubic", Filter::Bicubic)
      .value("nearest", Filter::Nearest)
      .value("lanczos", Filter::Lanczos);

  py::module_ ops = module.def_submodule("ops");
  define<Resize, int64_t, int64_t, Filter>(ops, "Resize");
  define<ResizeShorterSide, int64_t, std::optional<int64_t>, Filter>(ops, "ResizeShorterSide");
  define<RandomResizedCrop, int64_t, int64_t, Range, Range, Filter>(ops, "RandomResizedCrop");
  define<CenterCrop, int64_t, int64_t>(ops, "CenterCrop");
  define<RandomHorizontalFlip, double>(ops, "RandomHorizontalFlip");
  define<RandomVerticalFlip, double>(ops, "RandomVerticalFlip");
  define<RandomAffine, Range, Range, Range, Range, Range, Filter, Colour, std::optional<Range>>(
      ops, "RandomAffine");
  define<ColorJitter, Range, Range, Range, Range, bool>(ops, "ColorJitter");
  define<Grayscale>(ops, "Grayscale");
  define<GaussianBlur, std::array<int64_t, 2>, Range>(ops, "GaussianBlur");
  define<Solarize, double>(ops, "Solarize");
  define<Posterize, int>(ops, "Posterize");
  define<Equalize>(ops, "Equalize");
  define<Autocontrast>(ops, "Autocontrast");
  define<AdjustSharpness, double>(ops, "AdjustSharpness");
  define<RandomErasing, double, Range, Range, Floats, Floats, bool>(ops, "RandomErasing");
  define<RandomApply, Operations, double>(ops, "RandomApply");
  define<RandomChoice, Operations, std::vector<double>>(ops, "RandomChoice");
  define<RandomOrder, Operations>(ops, "RandomOrder");
  define<TrivialAugmentWide, int64_t, Filter, Colour>(ops, "TrivialAugmentWide");
  define<RandAugment, int64_t, int64_t, int64_t, Filter, Colour>(ops, "RandAugment");
  ops.def("Pad", [](Sides padding, Colour fill, int mode) {
    return Operation(Pad{padding, fill, static_cast<Pad::Mode>(mode)});
  });
  ops.def("RandomCrop",
          [](int64_t height, int64_t width, Sides padding, Colour fill, int mode, bool if_needed) {
            return Operation(RandomCrop{
                height, width, {padding, fill, static_cast<Pad::Mode>(mode)}, if_needed});
          });
  ops.def("AutoAugment",
          [](const std::vector<std::vector<Step>>& policy, Filter filter, Colour fill) {
            AutoAugment augment{{}, filter, fill};
            for (const std::vector<Step>& steps : policy) {
              auto& sequence = augment.policy.emplace_back();
              for (const auto& [kind, p, magnitude] : steps)
                sequence.push_back({static_cast<Augmentation>(kind), p, magnitude});
            }
            return Operation(std::move(augment));
          });

  using data::BatchMix;
  py::class_<BatchMix>(module, "BatchMix")
      .def(py::init(
          [](const std::vector<std::tuple<int, double, double>>& choices, int64_t classes) {
            BatchMix mix{{}, classes};
            for (const auto& [kind, alpha, weight] : choices)
              mix.choices.push_back({static_cast<BatchMix::Kind>(kind), alpha, weight});
            mix.validate();
            return mix;
          }))
      .def("__call__", running(&BatchMix::operator()));
}

}  // namespace dlrt::bindings
