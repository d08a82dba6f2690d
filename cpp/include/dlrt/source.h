#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace dlrt::data {

/// One tensor of a sample.
struct Field {
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape;
};

struct Sample {
  int64_t index = 0;
  uint64_t key = 0;  ///< The seed for any randomness: a function of (seed, epoch, position).
};

/// A dataset that a DataLoader's threads read straight into batch buffers.
/// `read` is called from several threads at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;
  /// Writes the samples, one after another and row-major, into one buffer for each field.
  virtual void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const = 0;
  /// Gives a batch its last form, once it is on the loader's device.
  virtual void finish(std::vector<at::Tensor>& /*batch*/) const {}
};

/// Sample `i` is row `i` of each tensor. Contiguous tensors are shared, not copied.
class Tensors final : public Source {
 public:
  explicit Tensors(const std::vector<at::Tensor>& tensors);

  int64_t size() const override;
  std::vector<Field> fields() const override;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const override;

  const std::vector<at::Tensor>& tensors() const { return tensors_; }

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace dlrt::data
