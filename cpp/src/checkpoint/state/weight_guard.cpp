#include "checkpoint/state/weight_guard.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <map>
#include <set>

#include "checkpoint/format/tensor_bytes.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// An optimizer's step moves several times its weights' bytes, so the copy is a small part of a
/// step at any size. This bounds its memory.
constexpr size_t most_bytes_copied_each_step = size_t{64} << 20;
constexpr size_t largest_watched_buffer = size_t{1} << 20;
constexpr int64_t sampled_elements = 16;
/// Layers may be unfrozen in mid-run.
constexpr int64_t steps_between_searches = 1024;

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && tensor.has_storage() &&
         !tensor.is_meta() && !tensor.is_inference() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.numel() > 0;
}

/// A stretch from the middle, since the first rows of an embedding may never be trained.
at::Tensor sample_of(const at::Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense()) return tensor;
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  const int64_t count = std::min(tensor.numel(), sampled_elements);
  return tensor.as_strided({count}, {1}, tensor.storage_offset() + (tensor.numel() - count) / 2);
}

bool is_laid_out_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
         a.device() == b.device();
}

}  // namespace

/// Those of the models that an optimizer of the state trains; or if there are none, of all.
void WeightGuard::find_tensors() {
  std::set<const c10::TensorImpl*> optimized;
  for (const auto& [name, object] : state_) {
    if (object->role() != Stateful::Role::Optimizer) continue;
    for (const at::Tensor& each : object->parameters())
      optimized.insert(each.unsafeGetTensorImpl());
  }
  std::vector<size_t> models;
  std::vector<size_t> trained;
  for (size_t index = 0; index < state_.size(); ++index) {
    if (state_[index].second->role() != Stateful::Role::Model) continue;
    models.push_back(index);
    const auto is_optimized = [&](const at::Tensor& each) {
      return optimized.contains(each.unsafeGetTensorImpl());
    };
    if (std::ranges::any_of(state_[index].second->parameters(), is_optimized))
      trained.push_back(index);
  }

  std::map<Key, at::Tensor> earlier;
  for (const Watched& each : watched_) earlier[{each.model, each.key}] = each.tensor;
  watched_.clear();

  size_t bytes = 0;
  for (const size_t model : trained.empty() ? models : trained) {
    for (auto& [key, tensor] : state_[model].second->weights()) {
      if (is_plain(tensor)) watched_.push_back({model, std::move(key), std::move(tensor)});
    }
    for (auto& [key, tensor] : state_[model].second->buffers()) {
      // A module that makes its buffer anew as it trains would leave the copy behind.
      const auto known = earlier.find({model, key});
      if (known != earlier.end() && !known->second.is_same(tensor)) remade_.insert(known->first);
      if (!is_plain(tensor) || tensor.nbytes() > largest_watched_buffer ||
          remade_.contains({model, key}))
        continue;
      watched_.push_back({model, std::move(key), std::move(tensor), true});
    }
  }
  for (const Watched& each : watched_) bytes += each.tensor.nbytes();
  is_small_ = bytes <= most_bytes_copied_each_step;
}

void WeightGuard::copy(Mode mode) {
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  mode_ = mode;
  copies_.resize(watched_.size());
  // A device copies all tensors of one type with one kernel.
  std::map<std::pair<c10::DeviceIndex, c10::ScalarType>, std::array<std::vector<at::Tensor>, 2>>
      batches;
  for (size_t i = 0; i < copies_.size(); ++i) {
    Watched& each = watched_[i];
    if (mode == Mode::Sample && each.is_buffer) continue;
    if (mode == Mode::Sample && each.address != each.tensor.const_data_ptr()) {
      each.address = each.tensor.const_data_ptr();
      each.sample = sample_of(each.tensor);
    }
    const at::Tensor& from = mode == Mode::Whole ? each.tensor : each.sample;
    at::Tensor& to = copies_[i];
    if (!is_laid_out_alike(to, from)) to = at::empty_like(from);
    if (from.is_cpu() && from.strides() == to.strides() && !from.is_conj() && !from.is_neg()) {
      std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
      continue;
    }
    auto& [targets, sources] = batches[{from.device().index(), from.scalar_type()}];
    targets.push_back(to);
    sources.push_back(from);
  }
  for (const auto& [kind, batch] : batches) at::_foreach_copy_(batch[0], batch[1]);
}

void WeightGuard::note_step() {
  if (steps_ == 1 || steps_ % steps_between_searches == 0) find_tensors();
  ++steps_;
  try {
    copy(is_small_ ? Mode::Whole : Mode::Sample);
  } catch (const c10::OutOfMemoryError&) {
    is_small_ = false;
    copies_.clear();
    copy(Mode::Sample);
  }
}

void WeightGuard::note_restore() {
  steps_ = 0;
  watched_.clear();
  find_tensors();
  copy(Mode::Sample);
}

void WeightGuard::keep_all() {
  if (mode_ == Mode::Kept || !replaced().empty()) return;
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  find_tensors();
  copies_.clear();
  for (const Watched& each : watched_) {
    copies_.push_back(each.tensor.to(c10::kCPU, each.tensor.scalar_type(), false, /*copy=*/true));
  }
  mode_ = Mode::Kept;
}

void WeightGuard::clear() {
  mode_ = Mode::Off;
  copies_.clear();
  watched_.clear();
}

std::pair<std::vector<at::Tensor>, bool> WeightGuard::present_tensors() const {
  std::map<Key, at::Tensor> weights;
  std::map<Key, at::Tensor> buffers;
  std::set<size_t> models;
  for (const Watched& each : watched_) models.insert(each.model);
  for (const size_t model : models) {
    for (const auto& [key, tensor] : state_[model].second->weights()) {
      if (is_plain(tensor)) weights[{model, key}] = tensor;
    }
    for (const auto& [key, tensor] : state_[model].second->buffers())
      buffers[{model, key}] = tensor;
  }
  std::vector<at::Tensor> tensors;
  for (const Watched& each : watched_) {
    const auto found = (each.is_buffer ? buffers : weights).extract({each.model, each.key});
    tensors.push_back(found ? found.mapped() : each.tensor);
  }
  return {tensors, !weights.empty()};
}

std::string WeightGuard::replaced() const {
  if (mode_ == Mode::Off) return "";
  const std::vector<at::Tensor> tensors = present_tensors().first;
  for (size_t i = 0; i < copies_.size(); ++i) {
    if (watched_[i].is_buffer) continue;
    if (!is_plain(tensors[i]) ||
        !differences(mode_ == Mode::Sample ? sample_of(tensors[i]) : tensors[i], copies_[i])
             .empty()) {
      return state_[watched_[i].model].first;
    }
  }
  return "";
}

bool WeightGuard::can_put_back() const {
  return (mode_ == Mode::Whole || mode_ == Mode::Kept) && !present_tensors().second;
}

void WeightGuard::with_noted_weights(const std::function<void()>& work) const {
  const std::vector<at::Tensor> tensors = present_tensors().first;
  std::vector<at::Tensor> loaded;
  const auto put_back = c10::make_scope_exit([&] {
    // Backwards, for a tensor that two models share.
    for (size_t i = loaded.size(); i-- > 0;) tensors[i].set_data(loaded[i]);
  });
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor noted = copies_[i].to(tensors[i].device());
    loaded.push_back(tensors[i].variable_data());
    tensors[i].set_data(noted);
  }
  work();
}

std::string first_trainable(const State& state, const std::vector<std::string>& names,
                            bool checks_live_weights) {
  if (names.empty()) return "";
  const std::set<std::string> wanted(names.begin(), names.end());
  for (const auto& [name, object] : state) {
    for (const auto& [key, tensor] : object->weights()) {
      std::string path = fmt::format("{}/{}", name, key);
      if (!wanted.contains(path)) continue;
      if (!checks_live_weights) return path;
      const at::Tensor dense = tensor.detach().cpu().contiguous();
      if (has_nonfinite(dense.scalar_type(),
                        {static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()})) {
        return path;
      }
    }
  }
  return "";
}

}  // namespace dlrt
