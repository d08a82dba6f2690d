#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>

namespace dlrt {

/// A row-major CPU tensor that owns `memory`.
inline at::Tensor tensor_over(c10::DataPtr memory, c10::IntArrayRef shape, c10::ScalarType dtype) {
  c10::Storage storage({}, c10::multiply_integers(shape) * c10::elementSize(dtype),
                       std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKey::CPU, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace dlrt
