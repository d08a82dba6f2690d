#pragma once

#include "data/order.h"

// The orders of streams and of mixtures. Like order.h, all of it is pure, and is stored format.
namespace dlrt {

/// One epoch of a source that is downloaded in blocks, in constant memory.
///
/// The blocks are shuffled and cut into windows. A window's blocks are dealt out to lanes, whose
/// samples are shuffled, and position `p` takes from lane `p % lanes`. So the lanes' turns repeat,
/// and `batch_samples` can give each rank the same few lanes in every batch.
class BlockOrder {
 public:
  BlockOrder(const data::Layout::Part& part, uint64_t seed, int64_t epoch, bool shuffle);
  int64_t index_at(int64_t position) const;

 private:
  data::Layout::Part part_;
  bool is_plain_;
  uint64_t key_;
  Order outer_;  ///< Of the blocks; or if it is plain, of the samples.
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

/// How many samples each part of a mixture of that `length` has given before `cursor`.
std::vector<int64_t> taken_before(const std::vector<data::Layout::Part>& parts, int64_t length,
                                  const Cursor& cursor);

/// This rank's samples of the global batch at `cursor`.
///
/// Which samples make a global batch depends only on their positions. Within it, a stream's and a
/// mixture's are sorted by their positions with the bits reversed, before the ranks divide them.
/// Two nodes then get the even and the odd lanes, and so on, and each downloads only its own
/// blocks.
std::vector<data::Sample> batch_samples(const data::Layout& layout, int64_t length, bool shuffle,
                                        const Cursor& cursor, const Slice& slice);

}  // namespace dlrt
