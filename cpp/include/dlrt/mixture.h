#pragma once

#include <memory>
#include <mutex>

#include "dlrt/source.h"

namespace dlrt::data {

/// Samples of several sources, in fixed shares. Under a `DataLoader`, each source goes through its
/// own epochs, whatever the mixture's are, and keeps its place if the weights change at a resume.
class Mixture final : public Source {
 public:
  /// An epoch has `length` samples. `weights` has one number of 0 or more for each of `sources`,
  /// which must give the same fields, and finish a batch in the same way.
  Mixture(std::vector<std::shared_ptr<const Source>> sources, const std::vector<double>& weights,
          int64_t length);

  int64_t size() const override { return length_; }
  std::vector<Field> fields() const override;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const override;
  void finish(std::vector<at::Tensor>& batch) const override;
  Layout layout() const override { return layout_; }
  void prefetch(std::span<const Sample> samples) const override;
  void wait_for(std::span<const Sample> samples) const override;

  /// Which source `index` stands for, and which of its samples. An index below `size()` is a place
  /// in the first epoch, unshuffled. From there on, the sources' own indices follow one another.
  std::pair<size_t, int64_t> locate(int64_t index) const;
  /// Whether the sources can share a batch.
  bool has_alike_sources() const;

 private:
  /// Each source's own samples.
  std::vector<std::vector<Sample>> split(std::span<const Sample> samples) const;

  std::vector<std::shared_ptr<const Source>> sources_;
  int64_t length_;
  Layout layout_;
  mutable std::once_flag checked_;
};

}  // namespace dlrt::data
