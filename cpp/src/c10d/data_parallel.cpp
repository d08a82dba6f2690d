#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "c10d/buckets.h"
#include "c10d/collectives.h"
#include "dlrt/distributed.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr size_t broadcast_bytes = size_t{250} << 20;

/// From rank 0, under other version counters, since a graph that is still alive may have saved
/// them.
void take_from_rank_zero(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                         std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.variable_data();
  if (!tensors.empty()) c10d::broadcast_coalesced(group, tensors, broadcast_bytes);
}

}  // namespace

struct GradientSync::Impl {
  std::function<std::vector<at::Tensor>()> buffers;
  DataParallelOptions options;
  std::unique_ptr<c10d::Reducer> reducer;  ///< Null in a job with no group.
  bool syncs = true;
  bool last_synced = true;
};

GradientSync::GradientSync(const NamedTensors& parameters,
                           std::function<std::vector<at::Tensor>()> buffers,
                           const DataParallelOptions& options)
    : impl_(std::make_shared<Impl>(Impl{std::move(buffers), options})) {
  require(options.bucket_bytes > 0, "bucket_bytes must be above 0, not {}", options.bucket_bytes);
  if (!options.group) return;
  std::vector<at::Tensor> all;
  std::vector<at::Tensor> trained;
  std::unordered_map<size_t, std::string> names;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    all.push_back(parameter);
    if (!parameter.requires_grad()) continue;
    names[trained.size()] = name;
    trained.push_back(parameter);
  }
  require(!trained.empty(),
          "DistributedDataParallel needs a module with at least one parameter that requires grad");
  c10d::verify_params_across_processes(options.group, trained, std::nullopt);
  take_from_rank_zero(options.group, all);
  if (options.broadcast_buffers) take_from_rank_zero(options.group, impl_->buffers());

  const auto first = std::min<int64_t>(c10d::kDefaultFirstBucketBytes, options.bucket_bytes);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      trained, {static_cast<size_t>(first), static_cast<size_t>(options.bucket_bytes)}));
  std::ranges::reverse(buckets);
  impl_->reducer = std::make_unique<c10d::Reducer>(
      trained, buckets, options.group, std::vector<bool>(trained.size()), options.bucket_bytes,
      options.find_unused_parameters, /*gradient_as_bucket_view=*/false, names, first,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false,
      std::vector<int64_t>());
  settle_buckets(*impl_->reducer);
}

void GradientSync::before_forward() {
  if (!impl_->reducer) return;
  if (at::GradMode::is_enabled()) {
    if (impl_->syncs) impl_->reducer->prepare_for_forward();
    impl_->reducer->rebuild_buckets();
  }
  if (impl_->last_synced && impl_->options.broadcast_buffers) {
    take_from_rank_zero(impl_->options.group, impl_->buffers());
  }
}

void GradientSync::after_forward(const std::vector<at::Tensor>& outputs) {
  impl_->last_synced = at::GradMode::is_enabled() && impl_->syncs;
  if (impl_->reducer && impl_->last_synced) impl_->reducer->prepare_for_backward(outputs);
}

GradientSync::NoSync::NoSync(GradientSync& owner)
    : flag_(owner.impl_->syncs), before_(std::exchange(flag_, false)) {}

Parallelism GradientSync::parallelism() const {
  if (!impl_->options.group) return {};
  return {.size = impl_->options.group->getSize(),
          .sum =
              [impl = impl_](const at::Tensor& tensor) {
                std::vector tensors{tensor};
                impl->options.group->allreduce(tensors)->wait();
              },
          .set_sync =
              [impl = impl_](bool syncs, bool window_is_empty) {
                impl->syncs = syncs;
                impl->last_synced = window_is_empty;
              },
          .synced = [impl = impl_] { return impl->last_synced; },
          .collectives = collectives_of(impl_->options.group)};
}

}  // namespace dlrt
