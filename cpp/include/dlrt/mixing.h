#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace dlrt::data {

/// torchvision's MixUp and CutMix, which mix each image of a batch, and its label, with the one
/// before it. It runs where the batch is, and never waits for a device. Thread safe.
struct BatchMix {
  /// `None` only turns the labels into probabilities.
  enum class Kind { MixUp, CutMix, None };
  /// One of the ways in which a batch may be mixed.
  struct Choice {
    Kind kind = Kind::MixUp;  ///< How.
    double alpha = 1;         ///< Of the Beta distribution that an image's own share is drawn from.
    double weight = 1;        ///< Its chance, relative to the other choices.
  };

  std::vector<Choice> choices;  ///< At least one.
  int64_t num_classes = 0;      ///< Needed if the labels are indices.

  /// Throws `std::invalid_argument` for a value that is out of range.
  void validate() const;
  /// Returns new images, and labels of shape `[batch, num_classes]`. `images` has the shape
  /// `[batch, channels, height, width]`, and `labels` holds indices or probabilities. `key` decides
  /// the draws: pass `DataLoader::batch_key`.
  std::pair<at::Tensor, at::Tensor> operator()(const at::Tensor& images, const at::Tensor& labels,
                                               uint64_t key) const;
};

}  // namespace dlrt::data
