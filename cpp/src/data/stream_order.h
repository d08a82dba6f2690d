#pragma once

#include "data/order.h"

// The orders of streams and of mixtures. Like order.h, all of it is pure, and is stored format.
namespace dlrt {

/// One epoch of a source that is downloaded in blocks, in constant memory.
///
/// The dataset is cut into as many stretches as a window has blocks, and each window takes a random
/// block of each stretch. So a window of a sorted dataset has each class in its true share. Its
/// blocks are dealt out at random to lanes, whose samples are shuffled, and position `p` takes from
/// lane `p % lanes`. So the lanes' turns repeat, and `batch_samples` can give each rank the same
/// few lanes in every batch.
class BlockOrder {
 public:
  BlockOrder(const data::Layout::Part& part, uint64_t seed, int64_t epoch, bool shuffle);
  int64_t index_at(int64_t position) const;
  /// The block that comes `number`th. Those of a window follow one another.
  int64_t block_at(int64_t number) const;

 private:
  data::Layout::Part part_;
  bool is_plain_;
  uint64_t key_;
  Order plain_;
};

/// Which part of a mixture gives each sample. The list is halved again and again, and each half
/// has had its share of the turns so far, to the nearest one.
class Turns {
 public:
  explicit Turns(const std::vector<data::Layout::Part>& parts);
  /// The part that has `turn`, and how many turns it has had before.
  std::pair<size_t, int64_t> at(int64_t turn) const;
  /// How many of the first `turns` each part has.
  std::vector<int64_t> taken(int64_t turns) const;

 private:
  /// How many of `turns` among the parts from `begin` to `end` go to their first half.
  int64_t first_half(size_t begin, size_t end, int64_t turns) const;

  std::vector<uint64_t> sums_;  ///< Of the weights before each part, as integers.
};

/// How many samples a mixture's epoch takes from its sources.
struct EpochSize {
  int64_t length = 0;
  int64_t unit = 1;  ///< Only whole ones are taken: with `drop_last`, the global batch.

  static EpochSize of(int64_t length, const LoaderOptions& options) {
    return {length, options.drop_last ? global_size(options) : 1};
  }
  /// How many it takes from `position` on.
  int64_t from(int64_t position) const { return (length - position) / unit * unit; }
  bool operator==(const EpochSize&) const = default;
};

/// How many samples each part of a mixture has given before `cursor`.
std::vector<int64_t> taken_before(const std::vector<data::Layout::Part>& parts, EpochSize epoch,
                                  const Cursor& cursor);

/// This rank's samples of the global batch at `cursor`.
///
/// Which samples make a global batch depends only on their positions. Within it, a stream's and a
/// mixture's are sorted by their positions with the bits reversed, before the ranks divide them.
/// Two nodes then get the even and the odd lanes, and so on, and each downloads only its own
/// blocks.
std::vector<data::Sample> batch_samples(const data::Layout& layout, int64_t length,
                                        const LoaderOptions& options, const Cursor& cursor,
                                        const Slice& slice);

}  // namespace dlrt
