#include "amp/sum_tree.h"

namespace dlrt {
namespace {

at::Tensor added(at::Tensor left, at::Tensor right) {
  if (!left.defined()) return right;
  if (right.defined()) left.add_(right);
  return left;
}

}  // namespace

std::vector<Subtree> subtrees_between(int64_t first, int64_t end) {
  std::vector<Subtree> all;
  for (; first < end; first += all.back().count) {
    int64_t count = 1;
    while (first % (2 * count) == 0 && first + 2 * count <= end) count *= 2;
    all.push_back({first, count});
  }
  return all;
}

void SumTree::push(Subtree place, at::Tensor sum) {
  while (!stack_.empty() && stack_.back().first.count == place.count &&
         stack_.back().first.first % (2 * place.count) == 0) {
    place = {stack_.back().first.first, 2 * place.count};
    sum = added(std::move(stack_.back().second), std::move(sum));
    stack_.pop_back();
  }
  stack_.emplace_back(place, std::move(sum));
}

std::vector<at::Tensor> SumTree::take_sums() {
  std::vector<at::Tensor> sums;
  for (auto& [place, sum] : std::exchange(stack_, {})) sums.push_back(std::move(sum));
  return sums;
}

at::Tensor SumTree::take_total() {
  at::Tensor total;
  for (; !stack_.empty(); stack_.pop_back())
    total = added(std::move(stack_.back().second), std::move(total));
  return total;
}

}  // namespace dlrt
