#include "dlrt/mixing.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/lerp.h>

#include <algorithm>
#include <cmath>

#include "images/draws.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// `own` of each row, and the rest of the row before it.
at::Tensor blend_with_previous(const at::Tensor& rows, double own) {
  const int64_t last = rows.size(0) - 1;
  at::Tensor mixed = at::empty_like(rows);
  at::Tensor first = mixed.narrow(0, 0, 1);
  at::Tensor others = mixed.narrow(0, 1, last);
  at::lerp_out(first, rows.narrow(0, last, 1), rows.narrow(0, 0, 1), own);
  at::lerp_out(others, rows.narrow(0, 0, last), rows.narrow(0, 1, last), own);
  return mixed;
}

/// Pastes a box of about `1 - own` of the area from the image before. Corrects `own` to the box.
at::Tensor paste_from_previous(const at::Tensor& images, double& own, Draws& draws) {
  at::Tensor mixed = images.clone();
  at::Tensor to = mixed;
  at::Tensor from = images;
  double share = 1;
  for (const int64_t dim : {3, 2}) {
    const int64_t side = images.size(dim);
    const int64_t centre = draws.up_to(side - 1);
    const auto half = static_cast<int64_t>(0.5 * std::sqrt(1 - own) * static_cast<double>(side));
    const int64_t begin = std::max<int64_t>(centre - half, 0);
    const int64_t length = std::min(centre + half, side) - begin;
    to = to.narrow(dim, begin, length);
    from = from.narrow(dim, begin, length);
    share *= static_cast<double>(length) / static_cast<double>(side);
  }
  const int64_t last = images.size(0) - 1;
  to.narrow(0, 0, 1).copy_(from.narrow(0, last, 1));
  to.narrow(0, 1, last).copy_(from.narrow(0, 0, last));
  own = 1 - share;
  return mixed;
}

at::Tensor probabilities_of(const at::Tensor& labels, int64_t classes) {
  if (labels.dim() == 2) {
    require(classes == 0 || labels.size(1) == classes,
            "the labels have {} columns, but num_classes is {}", labels.size(1), classes);
    return labels.is_floating_point() ? labels : labels.to(c10::kFloat);
  }
  require(classes > 0, "MixUp and CutMix need num_classes, since the labels are indices");
  require(!labels.is_floating_point(), "MixUp and CutMix need integer labels, or probabilities");
  // On a GPU, to look would be to wait. There, a label that is out of range fails an assertion.
  require(!labels.is_cpu() || !(labels.lt(0).logical_or(labels.ge(classes))).any().item<bool>(),
          "a label is not from 0 to {}. Set num_classes to the number of classes.", classes - 1);
  return labels.new_zeros({labels.size(0), classes}, c10::kFloat)
      .scatter_(1, labels.to(c10::kLong).unsqueeze(1), 1);
}

}  // namespace

void BatchMix::validate() const {
  require(num_classes >= 0, "num_classes cannot be {}", num_classes);
  for (const Choice& choice : choices) {
    require(choice.alpha > 0 && std::isfinite(choice.alpha), "alpha must be above 0, not {}",
            choice.alpha);
    require(choice.weight >= 0 && std::isfinite(choice.weight), "a weight cannot be {}",
            choice.weight);
  }
  require(std::ranges::any_of(choices, [](const Choice& choice) { return choice.weight > 0; }),
          "mixing needs a choice with a weight above 0");
}

std::pair<at::Tensor, at::Tensor> BatchMix::operator()(const at::Tensor& images,
                                                       const at::Tensor& labels,
                                                       uint64_t key) const {
  validate();
  require(
      images.dim() == 4 && (labels.dim() == 1 || labels.dim() == 2) &&
          labels.size(0) == images.size(0) && images.size(0) > 0,
      "MixUp and CutMix need a batch of images and a label for each, but got the shapes {} and {}",
      images.sizes().vec(), labels.sizes().vec());
  std::vector<double> weights;
  for (const Choice& choice : choices) {
    require(
        choice.kind != Kind::MixUp || images.is_floating_point(),
        "MixUp needs images of floats. End the transform with ToDtype(torch.float32, scale=True).");
    weights.push_back(choice.weight);
  }
  Draws draws(key);
  const Choice& choice = choices[draws.pick(weights)];
  const at::Tensor probabilities = probabilities_of(labels, num_classes);
  if (choice.kind == Kind::None) return {images, probabilities};
  double own = draw_beta(draws, choice.alpha);
  const at::Tensor mixed = choice.kind == Kind::MixUp ? blend_with_previous(images, own)
                                                      : paste_from_previous(images, own, draws);
  return {mixed, blend_with_previous(probabilities, own)};
}

}  // namespace dlrt::data
