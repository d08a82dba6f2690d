// Adds one to a tensor each time that it is run on the same directory.
#include <ATen/ops/zeros.h>
#include <dlrt/checkpoint.h>
#include <dlrt/world.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const c10::Device device = dlrt::init().device;
  const at::Tensor weight = at::zeros({1000}, device);
  const auto model = dlrt::model_state([&] { return dlrt::NamedTensors{{"weight", weight}}; });
  dlrt::CheckpointManager checkpoints(argv[1], {{"model", model}});
  checkpoints.restore();
  weight.add_(1);
  checkpoints.step();
  checkpoints.finish();
  std::cout << device.type() << " step " << checkpoints.current_step() << " sum "
            << weight.sum().item<int>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
