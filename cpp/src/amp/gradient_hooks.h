#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace dlrt {

/// Calls `hook` each time that autograd has added to the parameter's gradient, perhaps on one of
/// its own threads, for as long as the result lives.
[[nodiscard]] std::shared_ptr<void> after_gradient(const at::Tensor& parameter,
                                                   std::function<void()> hook);

/// Whether a `DistributedDataParallel` averages the parameter's gradient.
bool has_reducer(const at::Tensor& parameter);

}  // namespace dlrt
