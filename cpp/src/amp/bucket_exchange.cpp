#include "amp/bucket_exchange.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

namespace dlrt {
namespace {

/// A device's kernels reduce an aligned tensor in another order than an unaligned one.
constexpr int64_t aligned_elements = 128;

int64_t aligned(int64_t elements) {
  return (elements + aligned_elements - 1) / aligned_elements * aligned_elements;
}

}  // namespace

BucketExchange::BucketExchange(std::vector<at::Tensor> likes, const Parallelism& parallelism)
    : likes_(std::move(likes)), parallelism_(parallelism) {
  int64_t elements = 0;
  for (const at::Tensor& like : likes_) {
    offsets_.push_back(elements);
    elements += aligned(like.numel());
  }
  width_ = aligned(elements / parallelism.size + 1);
  flat_ = at::zeros({width_ * parallelism.size}, likes_.front().options());
  views_ = views_of(flat_);
}

std::vector<at::Tensor> BucketExchange::views_of(const at::Tensor& flat) const {
  std::vector<at::Tensor> views;
  for (size_t i = 0; i < likes_.size(); ++i) {
    const at::Tensor& like = likes_[i];  // Autograd gives a gradient its parameter's strides.
    views.push_back(like.is_non_overlapping_and_dense()
                        ? flat.as_strided(like.sizes(), like.strides(), offsets_[i])
                        : flat.narrow(0, offsets_[i], like.numel()).view(like.sizes()));
  }
  return views;
}

void BucketExchange::scatter(std::span<SumTree> trees, int64_t count) {
  const int64_t ranks = parallelism_.size;
  size_t rounds = 0;
  subtrees_.clear();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    subtrees_.push_back(subtrees_between(first_micro_batch(count, rank, ranks),
                                         first_micro_batch(count, rank + 1, ranks)));
    rounds = std::max(rounds, subtrees_.back().size());
  }
  std::vector<std::vector<at::Tensor>> sums;
  for (SumTree& tree : trees) sums.push_back(tree.take_sums());

  const auto pack = [&](size_t round, const std::vector<at::Tensor>& views) {
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> sources;
    for (size_t i = 0; i < views.size(); ++i) {
      if (at::Tensor& sum = sums[i].at(round); sum.defined()) {
        if (sum.is_same(views[i])) continue;
        targets.push_back(views[i]);
        sources.push_back(std::move(sum));
      } else {
        views[i].fill_(-0.0);  // Unlike 0, it leaves the bits of whatever it is added to.
      }
    }
    if (!targets.empty()) at::_foreach_copy_(targets, sources);
  };
  const auto width_bytes = width_ * static_cast<int64_t>(flat_.element_size());
  received_.resize(rounds);
  waits_.clear();
  for (size_t round = 0; round < rounds; ++round) {
    std::vector<int64_t> sizes;
    int64_t senders = 0;
    for (const std::vector<Subtree>& theirs : subtrees_) {
      sizes.push_back(round < theirs.size() ? width_bytes : 0);
      senders += round < theirs.size() ? 1 : 0;
    }
    const int64_t own_bytes = sizes[parallelism_.collectives.rank];
    at::Tensor sent = flat_.narrow(0, 0, 0);
    if (own_bytes > 0) {
      sent = round == 0 ? flat_ : at::zeros(flat_.sizes(), flat_.options());
      pack(round, round == 0 ? views_ : views_of(sent));
    }
    at::Tensor& received = received_[round];
    if (!received.defined() || received.numel() != senders * width_)
      received = at::empty({senders * width_}, flat_.options());
    waits_.push_back(parallelism_.collectives.all_to_all(received.view(c10::kByte),
                                                         sent.view(c10::kByte), std::move(sizes),
                                                         std::vector(ranks, own_bytes)));
  }
}

void BucketExchange::gather() {
  for (const Collectives::Wait& wait : std::exchange(waits_, {})) wait();
  SumTree tree;
  std::vector<int64_t> taken(received_.size());
  for (const std::vector<Subtree>& theirs : subtrees_) {
    for (size_t round = 0; round < theirs.size(); ++round)
      tree.push(theirs[round], received_[round].narrow(0, width_ * taken[round]++, width_));
  }
  // A device's allocator keeps freed memory, but a CPU's would have to fault it in again.
  received_.resize(flat_.is_cpu() ? 1 : 0);
  waits_ = {parallelism_.collectives.all_gather(flat_.view(c10::kByte),
                                                tree.take_total().view(c10::kByte))};
}

const std::vector<at::Tensor>& BucketExchange::wait() {
  for (const Collectives::Wait& wait : std::exchange(waits_, {})) wait();
  return views_;
}

}  // namespace dlrt
