#pragma once

#include "amp/sum_tree.h"
#include "dlrt/mixed_precision.h"

namespace dlrt {

/// Finishes the `SumTree`s of some tensors across the ranks. Each rank gets one slice of all ranks'
/// subtrees and adds them, and then all gather the slices. The collectives do no arithmetic.
class BucketExchange {
 public:
  /// `likes` have the shapes and strides of the sums, and one type and device.
  BucketExchange(std::vector<at::Tensor> likes, const Parallelism& parallelism);

  /// Where tensor `i` of this rank's first subtree is sent from. A sum that is made there needs no
  /// copy.
  const at::Tensor& place_of(size_t i) const { return views_[i]; }

  /// Every rank calls these three in this order. `trees` has one for each tensor, with this rank's
  /// share of `count` micro-batches. They are emptied.
  void scatter(std::span<SumTree> trees, int64_t count);
  void gather();
  /// The sums, which stay valid until the next `scatter`.
  const std::vector<at::Tensor>& wait();

 private:
  /// Where each tensor lies in a buffer of all.
  std::vector<at::Tensor> views_of(const at::Tensor& flat) const;

  const std::vector<at::Tensor> likes_;
  const Parallelism& parallelism_;
  std::vector<int64_t> offsets_;
  int64_t width_ = 0;  ///< Of a rank's slice.
  at::Tensor flat_;    ///< Sends the first subtree, and then receives the result.
  std::vector<at::Tensor> views_;

  std::vector<std::vector<Subtree>> subtrees_;  ///< Of each rank.
  std::vector<at::Tensor> received_;            ///< Each has one subtree of each rank that has it.
  std::vector<Collectives::Wait> waits_;
};

}  // namespace dlrt
