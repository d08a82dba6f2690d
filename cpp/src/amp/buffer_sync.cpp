#include "amp/buffer_sync.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>

#include "amp/gradients.h"
#include "support/report.h"

namespace dlrt {
namespace {

using TensorList = std::vector<at::Tensor>;

/// Under other version counters, since a graph that is still alive may have saved them.
TensorList untracked(const std::function<TensorList()>& list) {
  TensorList tensors = list ? list() : TensorList();
  for (at::Tensor& tensor : tensors) tensor = tensor.variable_data();
  return tensors;
}

TensorList copies_of(TensorList tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.clone();
  return tensors;
}

at::Tensor end_to_end(TensorList tensors) {
  if (tensors.empty()) return {};
  for (at::Tensor& tensor : tensors) tensor = tensor.reshape(-1).to(tensors[0].device());
  return at::cat(tensors);
}

void spread(const at::Tensor& flat, const TensorList& targets) {
  if (targets.empty()) return;
  TensorList sources;
  int64_t offset = 0;
  for (const at::Tensor& target : targets) {
    sources.push_back(flat.narrow(0, offset, target.numel()).view(target.sizes()));
    offset += target.numel();
  }
  at::_foreach_copy_(targets, sources);
}

/// A quantization observer, say, resizes its buffers in its first forward pass.
void overwrite(const std::function<TensorList()>& list, const TensorList& values) {
  const TensorList buffers = list ? list() : TensorList();
  require(buffers.size() == values.size(),
          "a forward pass has set a buffer that was None, so it would depend on which micro-batch "
          "a rank runs first. Give it its value before training, or make it persistent=False.");
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].sizes() != values[i].sizes()) {
      buffers[i].set_data(values[i].clone());
    } else {
      buffers[i].variable_data().copy_(values[i]);
    }
  }
}

}  // namespace

void broadcast_all(const TensorList& tensors, const Parallelism& parallelism) {
  constexpr size_t most_bytes = size_t{25} << 20;
  if (parallelism.size == 1) return;
  const at::NoGradGuard no_grad;
  for (const TensorList& group : by_device_and_type(tensors)) {
    TensorList some;
    size_t bytes = 0;
    for (const at::Tensor& tensor : group) {
      some.push_back(tensor.variable_data());
      bytes += tensor.nbytes();
      if (bytes < most_bytes && &tensor != &group.back()) continue;
      if (const at::Tensor flat = end_to_end(some); bytes > 0) {
        parallelism.collectives.broadcast(flat.view(c10::kByte))();
        spread(flat, some);
      }
      some.clear();
      bytes = 0;
    }
  }
}

void BufferSync::begin() {
  const at::NoGradGuard no_grad;
  statistics_ = untracked(options_.statistics);
  statistics_before_ = end_to_end(statistics_);
  others_before_ = copies_of(untracked(options_.buffers));
}

at::Tensor BufferSync::changes() const {
  return statistics_.empty() ? at::Tensor() : end_to_end(statistics_).sub_(statistics_before_);
}

void BufferSync::rewind(const MicroBatch& micro) {
  const at::NoGradGuard no_grad;
  spread(statistics_before_, statistics_);
  if (micro.turn == 0) others_after_ = copies_of(untracked(options_.buffers));
  overwrite(options_.buffers, others_before_);
}

void BufferSync::end(const at::Tensor& mean_changes) {
  const at::NoGradGuard no_grad;
  if (!statistics_.empty())
    spread(statistics_before_.add(mean_changes.to(statistics_before_.device())), statistics_);
  broadcast_all(others_after_, options_.parallelism);
  overwrite(options_.buffers, std::exchange(others_after_, {}));
}

}  // namespace dlrt
