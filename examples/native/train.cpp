// Trains a small convolutional network on MNIST, with no Python. Stop it in any way, and run it
// again; or let examples/mnist.py finish the run. For several ranks, start it with
// `torchrun --no-python`, srun or mpirun.
#include <dlrt/checkpoint.h>
#include <dlrt/distributed.h>
#include <dlrt/loader.h>
#include <dlrt/meter.h>
#include <dlrt/mixed_precision.h>
#include <dlrt/optim.h>
#include <dlrt/schedule.h>
#include <dlrt/spot.h>
#include <torch/nn/modules.h>

#include <iostream>

#include "mnist.h"

namespace nn = torch::nn;

constexpr int64_t epochs = 3;

nn::Sequential make_network() {
  nn::Sequential network;
  network->push_back(nn::Conv2d(nn::Conv2dOptions(1, 8, 5).stride(2).bias(false)));
  network->push_back(nn::BatchNorm2d(8));
  network->push_back(nn::ReLU());
  network->push_back(nn::Conv2d(nn::Conv2dOptions(8, 16, 3).stride(2).bias(false)));
  network->push_back(nn::BatchNorm2d(16));
  network->push_back(nn::ReLU());
  network->push_back(nn::Flatten());
  network->push_back(nn::Dropout(0.1));
  network->push_back(nn::Linear(16 * 5 * 5, 10));
  return network;
}

/// Each rank counts its share of the samples.
double accuracy(nn::Sequential& network, const mnist::Samples& samples, const dlrt::World& world) {
  const torch::NoGradGuard no_grad;
  dlrt::DataLoader loader(samples, {.batch_size = 500, .pad = false, .device = world.device});
  std::vector right{torch::zeros({}, world.device)};
  network->eval();
  for (const dlrt::Batch& batch : loader) {
    right[0] += network->forward(batch[0]).argmax(1).eq(batch[1]).sum();
  }
  network->train();
  if (world.size > 1) world.group()->allreduce(right)->wait();
  return right[0].item<double>() / samples->size();
}

void train(const mnist::Path& data, const mnist::Path& run) {
  // The device, the threads and the process group.
  const dlrt::World world = dlrt::init();
  torch::manual_seed(0);
  at::globalContext().setDeterministicCuDNN(true);

  // Batches that depend only on the seed, the epoch and the position.
  const auto [training, held_out] = mnist::read(data);
  const auto loader = std::make_shared<dlrt::DataLoader>(
      training,
      dlrt::LoaderOptions{
          .shuffle = true, .device = world.device, .global_batch_size = 32, .micro_batch_size = 8});

  nn::Sequential network = make_network();
  network->to(world.device);
  dlrt::DistributedDataParallel model(network);  // Alone, it only passes the call on.

  // From the loss to the update, in the device's best precision, and with the same bits on any
  // number of ranks.
  dlrt::FusedAdamW optimizer(network->parameters());
  const auto scheduler = std::make_shared<dlrt::LRScheduler>(
      optimizer, dlrt::one_cycle_lr(2e-2, epochs * loader->steps_per_epoch()));
  const auto amp = std::make_shared<dlrt::MixedPrecision>(
      network.ptr(), optimizer,
      dlrt::MixedPrecisionOptions{.clip_norm = 1.0,
                                  .scheduler = [scheduler] { scheduler->step(); },
                                  .parallelism = model.parallelism(),
                                  .loader = loader});

  // Everything that changes, under the names that examples/mnist.py uses.
  const auto meter = std::make_shared<dlrt::Meter>(
      run, dlrt::MeterOptions{.loader_stats = [loader] { return loader->stats(); }});
  dlrt::CheckpointManager checkpoints(
      run,
      {{"model", dlrt::module_state(network.ptr())},
       {"optimizer", dlrt::optimizer_state(optimizer)},
       {"scheduler", scheduler},
       {"amp", amp},
       {"loader", loader}},
      {.every_steps = 10,
       .retention = {.keep_best = dlrt::Best{"accuracy", dlrt::Best::Mode::Max}},
       .watcher = std::make_shared<dlrt::SpotWatcher>(),
       .meter = meter});

  checkpoints.restore();
  while (loader->epoch() < epochs) {
    for (const dlrt::Batch& batch : *loader) {
      at::Tensor loss;
      {
        const dlrt::Autocast autocast = amp->autocast();
        loss = nn::functional::cross_entropy(model.forward(batch[0]), batch[1]);
      }
      if (!amp->backward(loss)) continue;
      meter->record("loss", amp->loss());
      checkpoints.step();  // After a notice, saves and throws Preempted.
    }
    const dlrt::SaveHandle saved = checkpoints.begin_evaluating();
    saved.record({{"accuracy", accuracy(network, held_out, world)}});
    checkpoints.end_evaluating();
  }
  checkpoints.finish();

  const double last = accuracy(network, held_out, world);
  if (world.rank == 0)
    std::cout << "accuracy " << 100 * last << "% on " << held_out->size() << " held-out images\n";
}

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: train DATA_DIR RUN_DIR\n";
    return 2;
  }
  train(argv[1], argv[2]);
} catch (const dlrt::Preempted& stop) {
  std::cerr << stop.what() << '\n';
  return dlrt::Preempted::exit_code;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
