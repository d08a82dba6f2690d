#include "amp/gradient_hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace dlrt {
namespace {

struct OwnHook final : torch::autograd::FunctionPostHook {
  explicit OwnHook(std::function<void()> given) : hook(std::move(given)) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& outputs,
      const torch::autograd::variable_list& /*inputs*/) override {
    hook();
    return outputs;
  }
  std::function<void()> hook;
};

}  // namespace

std::shared_ptr<void> after_gradient(const at::Tensor& parameter, std::function<void()> hook) {
  const auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
  const uintptr_t key = accumulator->add_post_hook(std::make_unique<OwnHook>(std::move(hook)));
  return {nullptr, [accumulator, key](void* /*nothing*/) { accumulator->del_post_hook(key); }};
}

bool has_reducer(const at::Tensor& parameter) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(parameter);
  return accumulator && std::ranges::any_of(accumulator->post_hooks(), [](const auto& hook) {
           return dynamic_cast<const torch::autograd::utils::LambdaPostHook*>(hook.get()) !=
                  nullptr;
         });
}

}  // namespace dlrt
