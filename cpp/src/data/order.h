#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "dlrt/loader.h"

// Which sample comes where. All of it is pure, and is stored format: a checkpoint holds only a
// seed, an epoch and a position, so changing any result here changes what old runs resume to.
namespace dlrt {

constexpr uint64_t golden_gamma = 0x9e37'79b9'7f4a'7c15;

/// SplitMix64's finaliser: a bijection in which each input bit reaches every output bit.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31);
}

constexpr uint64_t derive(uint64_t key, uint64_t number) {
  return mix(key + (number + 1) * golden_gamma);
}

/// Where a mixture's weights last changed, and how many samples each source had given by then.
struct MixtureStart {
  int64_t epoch = 0;
  int64_t position = 0;
  std::vector<int64_t> taken;
};

/// Where a batch starts.
struct Cursor {
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t position = 0;
  uint64_t salt = 0;  ///< Changes the samples' keys, and not their order.
  std::shared_ptr<const MixtureStart> mixture_start;  ///< Null if the weights never changed.

  Cursor moved_to(int64_t to_epoch, int64_t to_position) const {
    return {seed, to_epoch, to_position, salt, mixture_start};
  }
  bool operator==(const Cursor&) const = default;
};

/// The samples of one epoch, shuffled or not, in constant memory and at any position at once.
class Order {
 public:
  Order(int64_t length, uint64_t seed, int64_t epoch, bool shuffle, uint64_t salt = 0);

  /// A position past the end, which only padding has, starts over but gets a key of its own.
  data::Sample at(int64_t position) const;
  std::vector<data::Sample> range(int64_t begin, int64_t count) const;
  /// The key of whatever sample comes at `position`. It does not depend on the length.
  uint64_t key_at(int64_t position) const {
    return derive(sample_key_, static_cast<uint64_t>(position));
  }

 private:
  uint64_t length_;
  bool shuffle_;
  int low_bits_;
  uint64_t low_mask_;
  uint64_t high_mask_;
  uint64_t sample_key_;
  std::array<uint64_t, 8> round_keys_{};
};

/// The seed for randomness that belongs to the whole batch which `rank` gets at `cursor`.
uint64_t batch_key(const Cursor& cursor, int64_t rank);

/// One rank's share of a global batch.
struct Slice {
  int64_t begin = 0;
  int64_t count = 0;
  int64_t next = 0;  ///< The position after the whole global batch.
};

/// Throws for options that are out of range.
LoaderOptions validated(const LoaderOptions& options);

/// The samples of all ranks in a full batch.
int64_t global_size(const LoaderOptions& options);

/// This rank's share of the global batch at `position`; nothing once its epoch is over.
std::optional<Slice> slice_at(int64_t position, int64_t length, const LoaderOptions& options);

/// How many batches this rank gets in a whole epoch.
int64_t batch_count(int64_t length, const LoaderOptions& options);

}  // namespace dlrt
