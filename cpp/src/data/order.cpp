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

uint64_t batch_key(const Cursor& cursor, int64_t part) {
  const Order order(1, cursor.seed, cursor.epoch, false, cursor.salt);
  return derive(mix(~order.key_at(cursor.position)), part);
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
    within("global_batch_size", *global, options.micro_batch_size ? 1 : options.world_size,
           int64_t{1} << 40);
  }
  if (const auto micro = options.micro_batch_size) {
    require(options.global_batch_size.has_value(), "micro_batch_size needs a global_batch_size");
    const int64_t global = global_size(options);
    within("micro_batch_size", *micro, 1, global);
    const int64_t count = (global + *micro - 1) / *micro;
    require(options.world_size <= count,
            "a global batch of {0} has only {1} micro-batch(es) of {2}, which is too few for {3} "
            "ranks. Run on at most {1}. For more, lower micro_batch_size or raise "
            "global_batch_size, which changes the run's results from there on.",
            global, count, *micro, options.world_size);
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

MicroBatch micro_batch_at(const Cursor& at, int64_t total, const LoaderOptions& options) {
  const int64_t size = options.micro_batch_size.value_or(total);
  const int64_t count = (total + size - 1) / size;
  const int64_t first = first_micro_batch(count, options.rank, options.world_size);
  const int64_t own = first_micro_batch(count, options.rank + 1, options.world_size) - first;
  const int64_t most = first_micro_batch(count, 1, options.world_size);
  const int64_t number = at.turn < own ? first + at.turn : 0;  // Padding repeats the first.
  return {.number = number,
          .count = count,
          .samples = at.turn < own ? std::min(size, total - number * size) : 0,
          .total = total,
          .turn = at.turn,
          .turns = at.in_lockstep ? most : std::max<int64_t>(own, options.pad ? 1 : 0),
          .key = batch_key(at, -1)};
}

std::optional<Slice> slice_at(const Cursor& at, int64_t length, const LoaderOptions& options) {
  if (!options.micro_batch_size) return slice_at(at.position, length, options);
  const int64_t total = std::min(length - at.position, global_size(options));
  if (total <= 0 || (total < global_size(options) && options.drop_last)) return std::nullopt;
  const MicroBatch micro = micro_batch_at(at, total, options);
  if (micro.turn >= micro.turns) return std::nullopt;
  const int64_t offset = micro.number * *options.micro_batch_size;
  return Slice{at.position + offset, std::min(*options.micro_batch_size, total - offset),
               at.position + total, micro.is_last()};
}

int64_t batch_count(int64_t length, const LoaderOptions& options, bool in_lockstep) {
  const int64_t global = global_size(options);
  const Cursor last{.position = length / global * global, .in_lockstep = in_lockstep};
  const auto batches = [&](int64_t total) {
    return options.micro_batch_size ? micro_batch_at(last, total, options).turns : 1;
  };
  return length / global * batches(global) +
         (slice_at(last, length, options) ? batches(length % global) : 0);
}

uint64_t upcoming_key(const Cursor& at, int64_t length, const LoaderOptions& options) {
  if (!options.micro_batch_size) return batch_key(at, options.rank);
  const int64_t total = std::clamp<int64_t>(length - at.position, 1, global_size(options));
  return batch_key(at, micro_batch_at(at, total, options).number);
}

int64_t step_count(int64_t length, const LoaderOptions& options) {
  const int64_t global = global_size(options);
  return (length + (options.drop_last ? 0 : global - 1)) / global;
}

}  // namespace dlrt
