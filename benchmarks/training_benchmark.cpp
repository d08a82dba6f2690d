#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randperm.h>
#include <benchmark/benchmark.h>

#include "data/order.h"
#include "dlrt/grad_scaler.h"
#include "dlrt/loader.h"

namespace dlrt {
namespace {

constexpr int64_t image_count = 60'000;
constexpr int64_t images_a_batch = 64;

void shuffled_index(benchmark::State& state) {
  const Order order(state.range(0), 0, 0, true);
  int64_t position = 0;
  for ([[maybe_unused]] auto _ : state) benchmark::DoNotOptimize(order.at(position++));
}

std::vector<at::Tensor> labelled_images() {
  return {at::rand({image_count, 28, 28}), at::arange(image_count, at::kLong)};
}

void loader_epoch(benchmark::State& state) {
  DataLoader loader(std::make_shared<data::Tensors>(labelled_images()),
                    {.batch_size = images_a_batch, .shuffle = true, .num_workers = state.range(0)});
  for ([[maybe_unused]] auto _ : state) {
    for (const Batch& batch : loader) benchmark::DoNotOptimize(batch[0].const_data_ptr());
  }
  state.SetItemsProcessed(state.iterations() * image_count);
}

void loader_epoch_peer_index_select(benchmark::State& state) {
  const std::vector<at::Tensor> tensors = labelled_images();
  for ([[maybe_unused]] auto _ : state) {
    for (const at::Tensor& indices : at::randperm(image_count, at::kLong).split(images_a_batch)) {
      for (const at::Tensor& tensor : tensors) {
        benchmark::DoNotOptimize(tensor.index_select(0, indices).const_data_ptr());
      }
    }
  }
  state.SetItemsProcessed(state.iterations() * image_count);
}

void scaler_step(benchmark::State& state) {
  std::vector<at::Tensor> parameters;
  for (int64_t i = 0; i < state.range(0); ++i) {
    parameters.push_back(at::rand({64}));
    parameters.back().mutable_grad() = at::rand({64});
  }
  const OptimizerRef optimizer{&parameters, [&] { return parameters; }, [] {}};
  GradScaler scaler({.init_scale = 1, .growth_interval = int64_t{1} << 30});
  scaler.scale(parameters[0]);
  for ([[maybe_unused]] auto _ : state) {
    scaler.step(optimizer);
    scaler.update();
  }
}

BENCHMARK(shuffled_index)->Arg(60'000)->Arg(5'000'000'000);
BENCHMARK(loader_epoch)->Arg(0)->Arg(1)->UseRealTime();
BENCHMARK(loader_epoch_peer_index_select)->UseRealTime();
BENCHMARK(scaler_step)->Arg(100);

}  // namespace
}  // namespace dlrt
