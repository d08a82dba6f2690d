#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "dlrt/loader.h"

// Which sample comes where. All of it is pure, and is stored format: a checkpoint holds only a
// seed, an epoch and a position, so changing any result here changes what old runs resume to.
namespace dlrt {

/// The samples of one epoch, shuffled or not, in constant memory and at any position at once.
class Order {
 public:
  Order(int64_t length, uint64_t seed, int64_t epoch, bool shuffle);

  /// A position past the end, which only padding has, starts over but gets a key of its own.
  data::Sample at(int64_t position) const;

 private:
  uint64_t length_;
  bool shuffle_;
  int low_bits_;
  uint64_t low_mask_;
  uint64_t high_mask_;
  uint64_t sample_key_;
  std::array<uint64_t, 8> round_keys_{};
};

/// One rank's share of a global batch.
struct Slice {
  int64_t begin = 0;
  int64_t count = 0;
  int64_t next = 0;  ///< The position after the whole global batch.
};

/// This rank's share of the global batch at `position`; nothing once its epoch is over.
std::optional<Slice> slice_at(int64_t position, int64_t length, const LoaderOptions& options);

/// How many batches this rank gets in a whole epoch.
int64_t batch_count(int64_t length, const LoaderOptions& options);

}  // namespace dlrt
