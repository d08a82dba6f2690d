#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace dlrt::data {

class RemoteSamples;

/// One tensor of a sample.
struct Field {
  c10::ScalarType dtype = c10::kFloat;  ///< The type of its elements.
  std::vector<int64_t> shape;           ///< Without the batch dimension.
};

/// A request for one sample.
struct Sample {
  int64_t index = 0;  ///< From 0 to `Source::size() - 1`.
  uint64_t key = 0;   ///< The seed for any randomness: a function of (seed, epoch, position).
};

/// Options of a source on S3.
struct StreamOptions {
  /// Where downloads are kept. A host's ranks and sources may share it. By default it is on a Deep
  /// Learning AMI's instance store, or else in the user's cache.
  std::optional<std::filesystem::path> cache_dir;
  /// The most that the directory holds. By default, half of the disk's free space.
  std::optional<int64_t> cache_bytes;
  /// The URL that was given to `dlrt index --out`. By default, the index is beside the shards.
  std::optional<std::string> index;
};

/// What a loader needs to know of a source to put its samples in order.
struct Layout {
  /// The source itself, or one source of a mixture.
  struct Part {
    int64_t size = 0;     ///< In samples.
    int64_t block = 0;    ///< The samples that are downloaded together, or 0 for a local source.
    int64_t window = 0;   ///< The blocks whose samples are shuffled together: a power of two.
    double weight = 1;    ///< In a mixture.
    uint64_t name = 0;    ///< In a mixture: a hash of its locations, or 0 if it has none.
    uint64_t shards = 0;  ///< Of a stream: a hash of its shards' names, without their folders.
  };
  std::vector<Part> parts;  ///< Empty for a local source that is no mixture.
  bool is_mixture = false;  ///< Whether the parts take turns.
  bool is_small = false;    ///< Whether it is a stream that is best downloaded all at once.
};

/// A dataset that a DataLoader's threads read straight into batch buffers.
/// `read` is called from several threads at once.
class Source {
 public:
  virtual ~Source() = default;

  /// The number of samples.
  virtual int64_t size() const = 0;
  /// The tensors of a sample, which are the same for every sample.
  virtual std::vector<Field> fields() const = 0;
  /// Writes `samples`, one after another and row-major, into `buffers`, which has one buffer for
  /// each field.
  virtual void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const = 0;
  /// Post-processes `batch`, one tensor for each field, once it is on the loader's device.
  virtual void finish(std::vector<at::Tensor>& /*batch*/) const {}

  // The rest is for sources that stream or mix.

  /// Decides the order that a loader reads it in.
  virtual Layout layout() const;
  /// The paths or URLs that it reads, if any.
  virtual std::vector<std::string> locations() const { return {}; }
  /// Starts to download `samples`, which a loader will read soon.
  virtual void prefetch(std::span<const Sample> samples) const;
  /// Waits for those of `samples` that `prefetch` is downloading.
  virtual void wait_for(std::span<const Sample> samples) const;
  /// Downloads `samples` side by side, for a caller that will now read them one by one.
  void gather(std::span<const Sample> samples) const;

 protected:
  const RemoteSamples* remote() const { return remote_.get(); }  ///< Null for a local source.
  void stream_from(std::shared_ptr<const RemoteSamples> remote) { remote_ = std::move(remote); }

 private:
  friend class Mixture;
  std::shared_ptr<const RemoteSamples> remote_;
};

/// Sample `i` is row `i` of each tensor. Contiguous tensors are shared, not copied.
class Tensors final : public Source {
 public:
  /// `tensors` must be dense, on the CPU, and have the same number of rows.
  explicit Tensors(const std::vector<at::Tensor>& tensors);

  int64_t size() const override;
  std::vector<Field> fields() const override;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const override;

  /// The tensors, made contiguous.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace dlrt::data
