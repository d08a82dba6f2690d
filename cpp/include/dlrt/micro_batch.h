#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace dlrt {

/// One micro-batch's place in its global batch.
struct MicroBatch {
  int64_t number = 0;   ///< Among those of all ranks, from 0.
  int64_t count = 1;    ///< Of the global batch's micro-batches.
  int64_t samples = 0;  ///< 0 for padding, which only keeps a rank in step with the others.
  int64_t total = 0;    ///< The samples of the global batch.
  int64_t turn = 0;     ///< Among this rank's own, from 0,
  int64_t turns = 1;    ///< and how many it has, with padding.
  uint64_t key = 0;     ///< The global batch's seed: a function of (seed, epoch, position).
  int64_t pass = 0;     ///< Changes when a new loop begins, or the loader is moved.

  bool is_last() const { return turn + 1 == turns; }  ///< On this rank.
};

/// What `MixedPrecision` needs of a loader that has a `micro_batch_size`.
class MicroBatchLoader {
 public:
  using Listener = std::function<void(const MicroBatch&)>;

  virtual ~MicroBatchLoader() = default;

  /// `listener` is told of each micro-batch as the loop gets it, in place of any earlier one. With
  /// `in_lockstep`, all ranks are padded to equally many. Throws `std::invalid_argument` unless the
  /// loader gives micro-batches to `rank` of `size` ranks.
  virtual void attach(std::weak_ptr<const Listener> listener, bool in_lockstep, int64_t rank,
                      int64_t size) = 0;
  /// The global batch has been trained on. Until then, the loader's state is from before it.
  virtual void end_global_batch() = 0;
};

/// The first of `count` micro-batches that `rank` of `size` ranks gets. They follow one another.
constexpr int64_t first_micro_batch(int64_t count, int64_t rank, int64_t size) {
  return (count * rank + size - 1) / size;
}

}  // namespace dlrt
