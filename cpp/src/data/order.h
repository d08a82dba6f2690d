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

/// One rank's share of a global batch, or one micro-batch of that.
struct Slice {
  int64_t begin = 0;
  int64_t count = 0;
  int64_t next = 0;     ///< The position after the whole global batch.
  bool is_last = true;  ///< Of this rank's in the global batch.
};

/// Where a batch starts.
struct Cursor {
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t position = 0;
  uint64_t salt = 0;  ///< Changes the samples' keys, and not their order.
  std::shared_ptr<const MixtureStart> mixture_start;  ///< Null if the weights never changed.
  int64_t turn = 0;          ///< How many of its micro-batches at `position` this rank has had.
  bool in_lockstep = false;  ///< Whether all ranks are padded to equally many.

  Cursor moved_to(int64_t to_epoch, int64_t to_position) const {
    return {seed, to_epoch, to_position, salt, mixture_start, 0, in_lockstep};
  }
  /// After the batch here, which is `slice`.
  Cursor after(const Slice& slice) const {
    Cursor next = moved_to(epoch, slice.is_last ? slice.next : position);
    if (!slice.is_last) next.turn = turn + 1;
    return next;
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

/// The seed for randomness that belongs to a whole batch: number `part` of the one at `cursor`.
uint64_t batch_key(const Cursor& cursor, int64_t part);

/// That of the batch which this rank gets at `at`, for a look at it.
uint64_t upcoming_key(const Cursor& at, int64_t length, const LoaderOptions& options);

/// Throws for options that are out of range.
LoaderOptions validated(const LoaderOptions& options);

/// The samples of all ranks in a full batch.
int64_t global_size(const LoaderOptions& options);

/// This rank's share of the global batch at `position`; nothing once its epoch is over.
std::optional<Slice> slice_at(int64_t position, int64_t length, const LoaderOptions& options);
/// The same, or with a `micro_batch_size` the micro-batch whose turn it is.
std::optional<Slice> slice_at(const Cursor& at, int64_t length, const LoaderOptions& options);

/// Of a global batch of `total` samples. If this rank has no such turn, it is beyond `turns`.
MicroBatch micro_batch_at(const Cursor& at, int64_t total, const LoaderOptions& options);

/// How many batches this rank gets in a whole epoch.
int64_t batch_count(int64_t length, const LoaderOptions& options, bool in_lockstep = false);
/// How many global batches a whole epoch has.
int64_t step_count(int64_t length, const LoaderOptions& options);

}  // namespace dlrt
