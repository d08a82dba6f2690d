#include "data/order.h"

#include <algorithm>
#include <bit>

#include "support/report.h"

namespace dlrt {

Order::Order(int64_t length, uint64_t seed, int64_t epoch, bool shuffle, uint64_t salt)
    : length_(static_cast<uint64_t>(length)), shuffle_(shuffle) {
  // A network on fewer than 8 bits reaches some permutations much more often than others.
  const int bits = std::max(static_cast<int>(std::bit_width(length_ - 1)), 8);
  low_bits_ = bits / 2;
  low_mask_ = (uint64_t{1} << low_bits_) - 1;
  high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
  const uint64_t key = derive(derive(0, seed), static_cast<uint64_t>(epoch));
  for (size_t round = 0; round < round_keys_.size(); ++round)
    round_keys_[round] = derive(key, round);
  sample_key_ = derive(key, round_keys_.size() + salt);
}

data::Sample Order::at(int64_t position) const {
  auto index = static_cast<uint64_t>(position);
  const uint64_t key = key_at(position);
  if (index >= length_) index %= length_;
  // A Feistel network permutes a power of two; following it until it lands back in range
  // permutes the range.
  while (shuffle_) {
    uint64_t low = index & low_mask_;
    uint64_t high = index >> low_bits_;
    for (size_t round = 0; round < round_keys_.size(); round += 2) {
      low = (low + mix(high ^ round_keys_[round])) & low_mask_;
      high = (high + mix(low ^ round_keys_[round + 1])) & high_mask_;
    }
    index = high << low_bits_ | low;
    if (index < length_) break;
  }
  return {static_cast<int64_t>(index), key};
}

std::vector<data::Sample> Order::range(int64_t begin, int64_t count) const {
  std::vector<data::Sample> samples(count);
  for (int64_t i = 0; i < count; ++i) samples[i] = at(begin + i);
  return samples;
}

uint64_t batch_key(const Cursor& cursor, int64_t rank) {
  const Order order(1, cursor.seed, cursor.epoch, false, cursor.salt);
  return derive(mix(~order.key_at(cursor.position)), rank);
}

LoaderOptions validated(const LoaderOptions& options) {
  const auto within = [](std::string_view name, int64_t value, int64_t least, int64_t most) {
    require(value >= least && value <= most, "{} must be from {} to {}, not {}", name, least, most,
            value);
  };
  within("batch_size", options.batch_size, 1, int64_t{1} << 40);
  within("world_size", options.world_size, 1, 1 << 20);
  within("rank", options.rank, 0, options.world_size - 1);
  within("num_workers", options.num_workers, 0, 1024);
  within("prefetch_factor", options.prefetch_factor, 1, 1024);
  if (const auto global = options.global_batch_size) {
    require(options.batch_size == 1, "give batch_size or global_batch_size, not both");
    within("global_batch_size", *global, options.world_size, int64_t{1} << 40);
  }
  return options;
}

int64_t global_size(const LoaderOptions& options) {
  return options.global_batch_size.value_or(options.batch_size * options.world_size);
}

std::optional<Slice> slice_at(int64_t position, int64_t length, const LoaderOptions& options) {
  const int64_t ranks = options.world_size;
  const int64_t rank = options.rank;
  const int64_t taken = std::min(length - position, global_size(options));
  if (taken <= 0 || (taken < global_size(options) && options.drop_last)) return std::nullopt;
  // Padding depends on the number of ranks, so a fixed global batch has it only as a last resort.
  if (options.pad && (!options.global_batch_size || taken < ranks)) {
    const int64_t size = (taken + ranks - 1) / ranks;
    return Slice{position + rank * size, size, position + taken};
  }
  const int64_t size = taken / ranks + (rank < taken % ranks ? 1 : 0);
  if (size == 0) return std::nullopt;
  return Slice{position + rank * (taken / ranks) + std::min(rank, taken % ranks), size,
               position + taken};
}

int64_t batch_count(int64_t length, const LoaderOptions& options) {
  const int64_t global = global_size(options);
  return length / global + (slice_at(length / global * global, length, options) ? 1 : 0);
}

}  // namespace dlrt
