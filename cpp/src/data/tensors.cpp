#include <cstring>

#include "dlrt/source.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// With `Bytes` as a constant, the copy of a label compiles to one move.
template <class Bytes>
void gather_rows(std::byte* to, const std::byte* from, std::span<const Sample> samples, Bytes row) {
  constexpr size_t ahead = 4;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i + ahead < samples.size()) __builtin_prefetch(from + samples[i + ahead].index * row);
    std::memcpy(to + i * row, from + samples[i].index * row, row);
  }
}

}  // namespace

Tensors::Tensors(const std::vector<at::Tensor>& tensors) {
  require(!tensors.empty(), "Tensors needs at least one tensor");
  for (const at::Tensor& tensor : tensors) {
    const size_t place = tensors_.size();
    require(tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_quantized(),
            "tensor {} must be a dense tensor on the CPU. Pass device= to the loader to move the "
            "batches.",
            place);
    require(tensor.dim() > 0, "tensor {} is a scalar, but each tensor needs one row per sample",
            place);
    require(tensor.size(0) == tensors[0].size(0),
            "tensor {} has {} rows and tensor 0 has {}. Each needs one row per sample.", place,
            tensor.size(0), tensors[0].size(0));
    tensors_.push_back(tensor.detach().resolve_conj().resolve_neg().contiguous());
  }
}

int64_t Tensors::size() const {
  return tensors_.front().size(0);
}

std::vector<Field> Tensors::fields() const {
  std::vector<Field> fields;
  fields.reserve(tensors_.size());
  for (const at::Tensor& tensor : tensors_) {
    fields.push_back({tensor.scalar_type(), tensor.sizes().slice(1).vec()});
  }
  return fields;
}

void Tensors::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  for (size_t field = 0; field < tensors_.size(); ++field) {
    const at::Tensor& tensor = tensors_[field];
    if (tensor.numel() == 0) continue;
    const auto* rows = static_cast<const std::byte*>(tensor.const_data_ptr());
    const size_t row = tensor.nbytes() / static_cast<size_t>(tensor.size(0));
    if (row == 8) {
      gather_rows(buffers[field], rows, samples, std::integral_constant<size_t, 8>());
    } else {
      gather_rows(buffers[field], rows, samples, row);
    }
  }
}

}  // namespace dlrt::data
