#include "amp/global_window.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <unistd.h>

#include <unordered_set>

#include "amp/gradient_hooks.h"
#include "amp/gradients.h"
#include "host/cores.h"
#include "support/elastic_agent.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt {

GlobalWindow::GlobalWindow(const MixedPrecisionOptions& options,
                           const std::vector<at::Tensor>& parameters, c10::Device device)
    : options_(options),
      device_(device),
      buffers_(options),
      listener_(std::make_shared<MicroBatchLoader::Listener>(
          [this](const MicroBatch& micro) { note_delivery(micro); })) {
  const Parallelism& parallelism = options.parallelism;
  require(options.accumulate == 1,
          "accumulate cannot be combined with a loader, whose global batch is the window");
  elastic_agent::require_resizable();
  const bool is_sharded = parallelism.shards != nullptr;
  options.loader->attach(listener_, is_sharded, parallelism.collectives.rank, parallelism.size);
  // Sums on a CPU are split among its threads, of which fewer ranks would each have more.
  if (device.is_cpu() && !user_chose_threads(std::getenv, "/proc/" + std::to_string(getppid())))
    at::set_num_threads(1);
  if (is_sharded) return;
  if (parallelism.set_sync) parallelism.set_sync(false, false);
  require(parallelism.set_sync || std::ranges::none_of(parameters, has_reducer),
          "the model is inside a DistributedDataParallel, which would average its gradients too. "
          "Pass that wrapper to MixedPrecision, or use none.");
  std::vector<at::Tensor> all = parameters;
  std::unordered_set<const void*> trained;
  for (const at::Tensor& each : parameters) trained.insert(each.unsafeGetTensorImpl());
  for (const auto& [name, each] :
       options.named_parameters ? options.named_parameters() : NamedTensors()) {
    if (!trained.contains(each.unsafeGetTensorImpl())) all.push_back(each);
  }
  for (const auto& list : {options.statistics, options.buffers}) {
    if (list) std::ranges::copy(list(), std::back_inserter(all));
  }
  broadcast_all(all, parallelism);
}

void GlobalWindow::seed(int64_t number) const {
  const std::array words{micro_.key, static_cast<uint64_t>(number)};
  const uint64_t key = short_hash_of(std::as_bytes(std::span(words)));
  for (const c10::Device device : {c10::Device(c10::kCPU), device_}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(key);
    if (device_.is_cpu()) break;
  }
  if (options_.seed) options_.seed(key);
}

void GlobalWindow::note_delivery(const MicroBatch& micro) {
  if (micro.pass != micro_.pass) {  // A loop that was left has no more to add.
    deliveries_ = 0;
    is_open_ = false;
  }
  ++deliveries_;
  micro_ = micro;
  if (micro.turn == 0) buffers_.begin();
  seed(micro.number);
}

at::Tensor GlobalWindow::totals_of(const at::Tensor& loss, const at::Tensor& weight) const {
  const at::NoGradGuard no_grad;
  const at::Tensor own = beside(weight.to(c10::kFloat), loss).reshape(1);
  const double share = static_cast<double>(micro_.samples) / static_cast<double>(micro_.total);
  std::vector parts{own, loss.detach().reshape(1).to(c10::kFloat) * own, own.new_full({1}, share)};
  if (const at::Tensor changes = buffers_.changes(); changes.defined())
    parts.push_back(changes.to(own.options()).mul(share));
  return at::where(own.gt(0), at::cat(parts), 0.0).to(device_);
}

at::Tensor GlobalWindow::add_replicated(const std::vector<at::Tensor>& parameters,
                                        const at::Tensor& share, const at::Tensor& totals) {
  std::vector<at::Tensor> trained;
  for (const at::Tensor& parameter : parameters) {
    parameter.mutable_grad().reset();
    if (parameter.requires_grad()) trained.push_back(parameter);
  }
  if (!replicated_ || !replicated_->suits(trained, totals)) {
    require(micro_.turn == 0,
            "parameters were frozen or unfrozen inside a global batch. Do that only after "
            "backward() has returned true.");
    replicated_.emplace(std::move(trained), totals, options_.parallelism);
  }
  return replicated_->add(micro_, totals, [&] {
    if (share.defined()) share.backward();
  });
}

at::Tensor GlobalWindow::add_sharded(const std::vector<at::Tensor>& parameters,
                                     const at::Tensor& loss, const at::Tensor& weight,
                                     const at::Tensor& totals, GradScaler& scaler) {
  if (micro_.turn == 0 || !sharded_) sharded_.emplace(micro_.turns, options_.parallelism);
  sharded_->add(parameters, loss, weight, scaler);
  sharded_totals_ = micro_.turn == 0 ? totals : sharded_totals_.add(totals);
  if (!micro_.is_last()) return {};
  sharded_->end(parameters);
  if (options_.parallelism.size > 1) options_.parallelism.sum(sharded_totals_);
  return sharded_totals_;
}

std::optional<LocalGradients> GlobalWindow::add(const std::vector<at::Tensor>& parameters,
                                                const at::Tensor& loss,
                                                const std::optional<at::Tensor>& weight,
                                                GradScaler& scaler) {
  require(deliveries_ > 0,
          "backward() needs a new micro-batch from its loader. Call it once for each, with the sum "
          "of your losses. A loader serves only the MixedPrecision that was given it last.");
  require(
      deliveries_ == 1 && is_open_ == (micro_.turn > 0),
      "the loader has given micro-batches that backward() has not been called for. Iterate over "
      "it directly, with no prefetching wrapper, and pass weight=0 for one that is not to count.");
  const auto count = static_cast<double>(micro_.count);
  // By default they are weighted by their samples, so that the weights' mean is 1.
  const double by_size =
      count * static_cast<double>(micro_.samples) / static_cast<double>(micro_.total);
  at::Tensor own = checked_weight(weight.value_or(at::scalar_tensor(by_size, c10::kDouble)), loss);
  if (micro_.samples == 0) own = own.new_zeros({});

  const bool is_sharded = options_.parallelism.shards != nullptr;
  // FSDP needs every backward pass, and a weight on a device cannot be read without a wait.
  const bool is_left_out = !is_sharded && own.is_cpu() && !own.is_nonzero();
  if (!is_left_out || loss.numel() != 1) require_scalar_loss(loss);

  const at::Tensor totals = totals_of(loss, own);
  at::Tensor sums;
  if (is_sharded) {
    sums = add_sharded(parameters, loss, own, totals, scaler);
  } else {
    // Scaled in any case, since the scaler starts at its first loss.
    const at::Tensor share = scaler.scale(loss.to(device_).mul(own.div(count)));
    sums = add_replicated(parameters, is_left_out ? at::Tensor() : share, totals);
  }
  buffers_.rewind(micro_);
  deliveries_ = 0;
  is_open_ = !micro_.is_last();
  if (is_open_) return std::nullopt;

  const at::NoGradGuard no_grad;
  const auto over_weights = [&](const at::Tensor& value) {
    return at::where(sums[0].gt(0), value.div(sums[0]), 0.0);
  };
  // By the sum, since only some ranks may have been given weights.
  if (const at::Tensor factor = over_weights(at::scalar_tensor(count, sums.options()));
      !is_sharded && !(factor.is_cpu() && factor.item<double>() == 1))
    multiply(dense_gradients(parameters), factor);
  loss_ = over_weights(sums[1]);
  buffers_.end(at::where(sums[2].gt(0), sums.slice(0, 3).div(sums[2]), 0.0));
  options_.loader->end_global_batch();
  seed(micro_.count);  // What the script draws before the next one is then alike too.
  return LocalGradients(parameters, options_.parallelism);
}

}  // namespace dlrt
