#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "dlrt/checkpoint.h"
#include "dlrt/loader.h"
#include "dlrt/mixed_precision.h"
#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// Trains in fp16 up to micro-batch `stop`, and returns the weights.
at::Tensor train_natively(const std::filesystem::path& directory, int64_t stop) {
  torch::manual_seed(0);
  const std::vector tensors{torch::randn({20, 4}), torch::randn({20, 1})};
  torch::nn::Linear model(4, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const auto loader = std::make_shared<DataLoader>(
      std::make_shared<data::Tensors>(tensors),
      LoaderOptions{.batch_size = 3, .shuffle = true, .num_workers = 1});
  const auto amp = std::make_shared<MixedPrecision>(
      std::vector{optimizer_ref(optimizer)},
      MixedPrecisionOptions{.dtype = c10::kHalf, .accumulate = 2, .clip_norm = 1.0});
  CheckpointManager checkpoints(
      directory, {{"model", module_state(model.ptr())}, {"amp", amp}, {"loader", loader}},
      {.max_steps = stop});

  checkpoints.restore();
  while (!checkpoints.done()) {
    for (const Batch& batch : *loader) {
      at::Tensor loss;
      {
        const Autocast autocast = amp->autocast();
        const at::Tensor guess = model(torch::dropout(batch[0], 0.2, true));
        EXPECT_EQ(guess.scalar_type(), c10::kHalf);
        loss = torch::mse_loss(guess, batch[1]);
      }
      amp->backward(loss);
      checkpoints.step();
      if (checkpoints.done()) break;
    }
  }
  checkpoints.finish();
  return model->weight.detach();
}

TEST(NativeTrainer, ResumesToTheSameBitsFromInsideAWindow) {
  const TemporaryDirectory root;
  const at::Tensor straight = train_natively(root.path / "straight", 30);
  EXPECT_FALSE(train_natively(root.path / "broken", 17).equal(straight));
  EXPECT_TRUE(train_natively(root.path / "broken", 30).equal(straight));
}

}  // namespace
}  // namespace dlrt::test
