#include "data/stream_order.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>

namespace dlrt {
namespace {

constexpr int64_t most_lanes = 256;

uint32_t reversed_bits(uint32_t bits) {
  bits = (bits & 0x5555'5555) << 1 | (bits >> 1 & 0x5555'5555);
  bits = (bits & 0x3333'3333) << 2 | (bits >> 2 & 0x3333'3333);
  return __builtin_bswap32((bits & 0x0f0f'0f0f) << 4 | (bits >> 4 & 0x0f0f'0f0f));
}

/// Where a random permutation of `count` numbers takes `number`. Most of these are short, and for
/// those `Order` is ten times as slow.
int64_t permuted(int64_t number, int64_t count, uint64_t key) {
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  const std::array keys{derive(key, 0), derive(key, 1), derive(key, 2), derive(key, 3)};
  auto x = static_cast<uint64_t>(number);
  do {
    for (const uint64_t each : keys) {
      x = (x * (each >> 32 | 1) + each) & mask;
      x ^= x >> (bits / 2 + 1);
    }
  } while (x >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(x);
}

/// The turns since the weights last changed, and what had been taken then.
std::pair<int64_t, std::vector<int64_t>> since_start(size_t parts, EpochSize epoch,
                                                     const Cursor& cursor) {
  const auto turns_since = [&](const MixtureStart& start) {
    if (cursor.epoch == start.epoch)
      return std::min(cursor.position - start.position, epoch.from(start.position));
    return epoch.from(start.position) + (cursor.epoch - start.epoch - 1) * epoch.from(0) +
           std::min(cursor.position, epoch.from(0));
  };
  const auto& start = cursor.mixture_start;
  if (!start || std::tie(cursor.epoch, cursor.position) < std::tie(start->epoch, start->position))
    return {turns_since({}), std::vector<int64_t>(parts)};
  std::vector<int64_t> taken = start->taken;
  taken.resize(parts);
  return {turns_since(*start), taken};
}

/// A sample, as the `position`th of an epoch of a part.
struct Placed {
  size_t part;
  int64_t epoch;
  int64_t position;
};

}  // namespace

BlockOrder::BlockOrder(const data::Layout::Part& part, uint64_t seed, int64_t epoch, bool shuffle)
    : part_(part),
      is_plain_(!shuffle || part.block == 0),
      key_(derive(mix(~seed), epoch)),
      plain_(part.size, seed, epoch, shuffle) {}

int64_t BlockOrder::block_at(int64_t number) const {
  const int64_t blocks = part_.size / part_.block;
  if (is_plain_ || number >= blocks) return number;  // A last one that is not full stays last.
  const int64_t stretches = part_.window;
  const int64_t window = number / stretches;
  const int64_t count = std::min(stretches, blocks - window * stretches);
  const int64_t choice = permuted(number % stretches, count, derive(derive(key_, 0), window));
  // A last window that is not full has a block of each stretch that is one longer than the rest.
  const int64_t stretch = ((choice + 1) * stretches - 1) / count;
  const int64_t first = stretch * blocks / stretches;
  const int64_t end = (stretch + 1) * blocks / stretches;
  return first + permuted(window, end - first, derive(derive(key_, 1), stretch));
}

int64_t BlockOrder::index_at(int64_t position) const {
  if (is_plain_) return plain_.at(position).index;
  const int64_t lanes = std::min(part_.window, most_lanes);
  const int64_t start = position - position % (part_.window * part_.block);
  const int64_t count = std::min(part_.window * part_.block, part_.size - start);
  const int64_t lane = position % lanes;
  const int64_t in_lane = count / lanes + (lane < count % lanes ? 1 : 0);
  const int64_t slot =
      start + lane * (count / lanes) + std::min(lane, count % lanes) +
      permuted((position - start) / lanes, in_lane, derive(derive(key_, 2), start + lane));
  return block_at(slot / part_.block) * part_.block + slot % part_.block;
}

Turns::Turns(const std::vector<data::Layout::Part>& parts) : sums_{0} {
  double total = 0;
  for (const auto& part : parts) total += part.weight;
  for (const auto& part : parts)
    sums_.push_back(sums_.back() + std::llround(part.weight / total * 0x1p52));
}

int64_t Turns::first_half(size_t begin, size_t end, int64_t turns) const {
  const uint64_t all = sums_[end] - sums_[begin];
  const __uint128_t share = sums_[(begin + end) / 2] - sums_[begin];
  return all == 0 ? 0 : static_cast<int64_t>((share * turns + all / 2) / all);
}

std::pair<size_t, int64_t> Turns::at(int64_t turn) const {
  size_t begin = 0;
  for (size_t end = sums_.size() - 1; end - begin > 1;) {
    const int64_t before = first_half(begin, end, turn);
    const bool is_first = first_half(begin, end, turn + 1) > before;
    (is_first ? end : begin) = (begin + end) / 2;
    turn = is_first ? before : turn - before;
  }
  return {begin, turn};
}

std::vector<int64_t> Turns::taken(int64_t turns) const {
  std::vector<int64_t> counts;
  for (size_t part = 0; part + 1 < sums_.size(); ++part) {
    int64_t count = turns;
    for (size_t begin = 0, end = sums_.size() - 1; end - begin > 1;) {
      const int64_t first = first_half(begin, end, count);
      const bool is_first = part < (begin + end) / 2;
      (is_first ? end : begin) = (begin + end) / 2;
      count = is_first ? first : count - first;
    }
    counts.push_back(count);
  }
  return counts;
}

std::vector<int64_t> taken_before(const std::vector<data::Layout::Part>& parts, EpochSize epoch,
                                  const Cursor& cursor) {
  auto [turns, taken] = since_start(parts.size(), epoch, cursor);
  std::ranges::transform(taken, Turns(parts).taken(turns), taken.begin(), std::plus());
  return taken;
}

std::vector<data::Sample> batch_samples(const data::Layout& layout, int64_t length,
                                        const LoaderOptions& options, const Cursor& cursor,
                                        const Slice& slice) {
  const bool shuffle = options.shuffle;
  const Order plain(length, cursor.seed, cursor.epoch, shuffle, cursor.salt);
  const auto& parts = layout.parts;
  if (parts.empty()) return plain.range(slice.begin, slice.count);

  const Turns turns(parts);
  const auto [first_turn, taken] =
      since_start(parts.size(), EpochSize::of(length, options), cursor);
  std::vector<Placed> batch;
  for (int64_t position = cursor.position; position < slice.next; ++position) {
    if (!layout.is_mixture) {
      batch.push_back({0, cursor.epoch, position});
      continue;
    }
    const auto [part, before] = turns.at(first_turn + position - cursor.position);
    const int64_t number = taken[part] + before;
    batch.push_back({part, number / parts[part].size, number % parts[part].size});
  }
  if (shuffle)
    std::ranges::stable_sort(batch, {},
                             [](const Placed& each) { return reversed_bits(each.position); });

  std::vector<int64_t> offsets{layout.is_mixture ? length : 0};
  for (const auto& part : parts) offsets.push_back(offsets.back() + part.size);
  std::map<std::pair<size_t, int64_t>, BlockOrder> orders;
  std::vector<data::Sample> samples;
  for (int64_t place = slice.begin; place < slice.begin + slice.count; ++place) {
    // Padding repeats samples of this batch, whose blocks are at hand.
    const auto [part, epoch, position] = batch[(place - cursor.position) % batch.size()];
    const uint64_t seed = layout.is_mixture ? derive(cursor.seed, part) : cursor.seed;
    const BlockOrder& order =
        orders.try_emplace({part, epoch}, parts[part], seed, epoch, shuffle).first->second;
    samples.push_back({offsets[part] + order.index_at(position), plain.key_at(place)});
  }
  return samples;
}

}  // namespace dlrt
