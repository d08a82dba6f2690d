#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// The one order in which the gradients of a global batch are added: micro-batches 0 and 1, 2 and 3,
// then those two sums, and so on. What is left over is added from the right. It is stored format.
namespace dlrt {

/// Micro-batches whose sum is a node of the tree.
struct Subtree {
  int64_t first = 0;
  int64_t count = 1;
};

/// The largest ones that lie whole between `first` and `end`, from left to right.
std::vector<Subtree> subtrees_between(int64_t first, int64_t end);

/// The sums of the whole subtrees so far. An undefined tensor counts as zero.
class SumTree {
 public:
  /// `place` follows the last one. `sum` may be added to in place, now or later.
  void push(Subtree place, at::Tensor sum);
  /// Whether the last sum is that very tensor; and a way to replace it with a copy.
  bool ends_with(const at::Tensor& sum) const { return stack_.back().second.is_same(sum); }
  void copy_last() { stack_.back().second = stack_.back().second.clone(); }
  /// One for each of `subtrees_between`. They are taken out.
  std::vector<at::Tensor> take_sums();
  /// The sum of all, which must have begun with micro-batch 0. It is taken out.
  at::Tensor take_total();

 private:
  std::vector<std::pair<Subtree, at::Tensor>> stack_;
};

}  // namespace dlrt
