#include "amp/gradient_sum.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "amp/gradient_hooks.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr size_t bucket_bytes = size_t{25} << 20;

}  // namespace

GradientSum::GradientSum(std::vector<at::Tensor> parameters, const at::Tensor& totals,
                         const Parallelism& parallelism)
    : parallelism_(parallelism),
      parameters_(std::move(parameters)),
      totals_size_(totals.numel()),
      trees_(parameters_.size() + 1) {
  for (size_t i = parameters_.size(); i-- > 0;) slots_.push_back({parameters_[i]});
  slots_.emplace_back();
  if (parallelism.size == 1) return;
  all_used_ = at::ones({std::ssize(parameters_)}, totals.options());
  make_buckets(at::cat({totals, all_used_}));
  for (size_t i = 0; i < parameters_.size(); ++i)
    hooks_.push_back(after_gradient(slots_[i].parameter, [this, i] { note_arrival(i); }));
}

void GradientSum::make_buckets(const at::Tensor& totals) {
  std::vector<at::Tensor> likes;
  size_t bytes = 0;
  const auto close = [&](size_t end) {
    const size_t first = end - likes.size();
    buckets_.push_back({first, end, BucketExchange(std::exchange(likes, {}), parallelism_)});
    bytes = 0;
  };
  for (size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor like = slots_[i].parameter.defined() ? slots_[i].parameter.detach() : totals;
    if (!likes.empty() && (bytes >= bucket_bytes || like.dtype() != likes[0].dtype() ||
                           like.device() != likes[0].device()))
      close(i);
    slots_[i].bucket = buckets_.size();
    likes.push_back(like);
    bytes += like.nbytes();
  }
  close(slots_.size());
}

bool GradientSum::suits(const std::vector<at::Tensor>& parameters, const at::Tensor& totals) const {
  return totals.numel() == totals_size_ &&
         std::ranges::equal(parameters, parameters_, {}, &at::Tensor::unsafeGetTensorImpl,
                            &at::Tensor::unsafeGetTensorImpl);
}

void GradientSum::note_arrival(size_t slot) {
  const std::scoped_lock lock(mutex_);
  if (++slots_[slot].arrivals != slots_[slot].expected || !is_overlapping_) return;
  const at::NoGradGuard no_grad;
  take_gradient(slot);  // At once, so that the next one gets its memory.
  if (!micro_.is_last()) return;
  --buckets_[slots_[slot].bucket].unready;
  // In one order on all ranks. The last says which parameters were used, and so has to wait.
  while (scattered_ + 1 < buckets_.size() && buckets_[scattered_].unready == 0) scatter_next();
}

void GradientSum::take_gradient(size_t index) {
  Slot& slot = slots_[index];
  if (std::exchange(slot.is_taken, true)) return;
  SumTree& tree = trees_[index];
  at::Tensor gradient = std::exchange(slot.parameter.mutable_grad(), {});
  if (!gradient.defined()) return tree.push({micro_.number}, {});
  require(gradient.layout() == c10::kStrided,
          "MixedPrecision with a loader cannot add sparse gradients. Pass sparse=False to the "
          "model's embeddings, or use accumulate in place of the loader.");
  slot.is_used = true;
  if (micro_.turn == 0 && !buckets_.empty()) {
    const Bucket& bucket = buckets_[slot.bucket];
    return tree.push({micro_.number},
                     bucket.exchange.place_of(index - bucket.first).copy_(gradient));
  }
  gradient = gradient.resolve_conj().resolve_neg();
  tree.push({micro_.number}, gradient);
  if (!tree.ends_with(gradient)) return;
  // Autograd may give two parameters views of one gradient; and a backward pass in a CUDA graph
  // leaves gradients in memory that its next replay overwrites.
  const bool is_shared = !storages_.insert(gradient.storage().unsafeGetStorageImpl()).second;
  if (is_shared || (gradient.is_cuda() && !micro_.is_last())) tree.copy_last();
}

void GradientSum::take_gradients(size_t first, size_t end) {
  if (micro_.samples == 0) return;
  for (size_t i = first; i < std::min(end, parameters_.size()); ++i) take_gradient(i);
  if (end < slots_.size()) return;
  at::Tensor totals = totals_;
  if (parallelism_.size > 1) {
    std::vector<float> used(parameters_.size());
    for (size_t i = 0; i < used.size(); ++i) used[i] = slots_[i].is_used ? 1 : 0;
    const bool are_all_used = std::ranges::count(used, 0) == 0;
    totals = at::cat({totals, are_all_used ? all_used_ : at::tensor(used).to(totals.options())});
  }
  trees_.back().push({micro_.number}, std::move(totals));
}

void GradientSum::scatter_next() {
  const at::NoGradGuard no_grad;
  Bucket& bucket = buckets_[scattered_];
  take_gradients(bucket.first, bucket.end);
  bucket.exchange.scatter(std::span(trees_).subspan(bucket.first, bucket.end - bucket.first),
                          micro_.count);
  // The one before has had the time of this one's gradients to arrive.
  if (scattered_ > 0) buckets_[scattered_ - 1].exchange.gather();
  ++scattered_;
}

at::Tensor GradientSum::add(const MicroBatch& micro, const at::Tensor& totals,
                            c10::function_ref<void()> backward) {
  if (micro.turn == 0) {
    std::ranges::fill(trees_, SumTree());
    for (Slot& slot : slots_) slot.is_used = false;
  }
  if (is_interrupted_ && micro.turn > 0)
    fail("a backward pass of this global batch has failed, so it cannot be finished");
  for (Slot& slot : slots_) {
    slot.arrivals = 0;
    slot.is_taken = false;
  }
  for (Bucket& bucket : buckets_) bucket.unready = bucket.end - bucket.first;
  micro_ = micro;
  totals_ = totals;
  scattered_ = 0;
  storages_.clear();
  if (micro.samples > 0) {
    // Reentrant activation checkpointing adds to a shared parameter several times in one pass, so
    // a pass has to be seen before any can be overlapped.
    is_interrupted_ = is_overlapping_ = knows_arrivals_ && !hooks_.empty();
    const auto restore = c10::make_scope_exit([&] { is_overlapping_ = false; });
    backward();
    is_interrupted_ = false;
  }
  for (Slot& slot : slots_) {
    if (slot.arrivals > slot.expected && slot.is_taken) {
      fail(
          "a parameter got more gradients in this backward pass than in any before, and the first "
          "had already been added. Pass use_reentrant=False to activation checkpointing.");
    }
    slot.expected = std::max(slot.expected, slot.arrivals);
    knows_arrivals_ = knows_arrivals_ || slot.arrivals > 0;
  }

  const at::NoGradGuard no_grad;
  if (micro.is_last() && parallelism_.size > 1) return finish_across_ranks();
  take_gradients(0, slots_.size());
  if (!micro.is_last()) return {};
  for (size_t i = 0; i < parameters_.size(); ++i)
    slots_[i].parameter.mutable_grad() = trees_[i].take_total();
  return trees_.back().take_total();
}

at::Tensor GradientSum::finish_across_ranks() {
  while (scattered_ < buckets_.size()) scatter_next();
  buckets_.back().exchange.gather();
  const at::Tensor totals = buckets_.back().exchange.wait().back();
  at::Tensor users;  // Reading them waits for the device, so it is put off until one is needed.
  for (Bucket& bucket : buckets_) {
    const std::vector<at::Tensor>& sums = bucket.exchange.wait();
    for (size_t i = bucket.first; i < std::min(bucket.end, parameters_.size()); ++i) {
      if (!slots_[i].is_used && !users.defined())
        users = totals.slice(0, totals_size_).to(c10::kCPU, c10::kFloat);
      if (slots_[i].is_used || users.const_data_ptr<float>()[i] > 0)
        slots_[i].parameter.mutable_grad() = sums[i - bucket.first];
    }
  }
  return totals.narrow(0, 0, totals_size_).clone();
}

}  // namespace dlrt
