#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "dlrt/mixed_precision.h"

namespace dlrt {
namespace {

MixedPrecisionOptions with_model(const std::shared_ptr<torch::nn::Module>& model,
                                 MixedPrecisionOptions options) {
  options.named_parameters = [model] { return model->named_parameters().pairs(); };

  std::vector<at::Tensor> statistics;
  std::vector<at::Tensor> others;
  for (const auto& buffer : model->named_buffers()) {
    const bool is_statistic =
        buffer.key().ends_with("running_mean") || buffer.key().ends_with("running_var");
    (is_statistic ? statistics : others).push_back(buffer.value());
  }
  if (!others.empty()) options.buffers = [others] { return others; };
  if (!statistics.empty()) options.statistics = [statistics] { return statistics; };

  if (const auto parameters = model->parameters(); !parameters.empty() && parameters[0].is_cuda()) {
    const c10::DeviceGuard there(parameters[0].device());
    // It asks for compute capability 8, and needs none of CUDA's headers.
    options.native_bf16 = at::detail::getCUDAHooks().supportsBFloat16ConvolutionWithCuDNNv8();
  }
  return options;
}

}  // namespace

MixedPrecision::MixedPrecision(const std::shared_ptr<torch::nn::Module>& model,
                               torch::optim::Optimizer& optimizer, MixedPrecisionOptions options)
    : MixedPrecision({optimizer_ref(optimizer)}, with_model(model, std::move(options))) {}

}  // namespace dlrt
