#include "data/batch_planner.h"

#include <algorithm>

namespace dlrt {

BatchPlanner::BatchPlanner(std::shared_ptr<const data::Source> source, const LoaderOptions& options)
    : source_(std::move(source)),
      options_(options),
      length_(source_->size()),
      layout_(source_->layout()) {
  double total = 0;
  for (const auto& part : layout_.parts) total += part.weight;
  for (const auto& part : layout_.parts) {
    if (part.block == 0 || part.weight == 0) continue;
    // Less than a window, so that the cache never needs three at once.
    const double positions =
        0.75 * static_cast<double>(part.window * part.block) * total / part.weight;
    const int64_t own =
        std::max(static_cast<int64_t>(std::min(positions, 1e7)), global_size(options_));
    horizon_ = horizon_ == 0 ? own : std::min(horizon_, own);
  }
}

Cursor BatchPlanner::after(const Cursor& at) const {
  return settled(at.after(slice(at).value_or(Slice{.next = length_})));
}

std::vector<data::Sample> BatchPlanner::samples(const Cursor& at) const {
  return batch_samples(layout_, length_, options_, at, slice(at).value_or(Slice{}));
}

std::vector<data::Sample> BatchPlanner::blocks_from(const Cursor& at) const {
  const data::Layout::Part& part = layout_.parts[0];
  const BlockOrder order(part, at.seed, at.epoch, options_.shuffle);
  const int64_t window = options_.shuffle ? part.window : 1;
  std::vector<data::Sample> blocks;
  for (int64_t number = at.position / part.block / window * window; number * part.block < length_;
       ++number)
    blocks.push_back({order.block_at(number) * part.block});
  return blocks;
}

std::vector<data::Sample> BatchPlanner::prepare(const Cursor& at) {
  std::vector<data::Sample> own = samples(at);
  if (horizon_ == 0) return own;
  {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_begun_, true)) return own;
    const auto lead = [&] {
      return (announced_.epoch - at.epoch) * length_ + announced_.position - at.position;
    };
    // Threads take their batches a little out of order. Anything else is a jump.
    const int64_t slack =
        (options_.num_workers * options_.prefetch_factor + 2) * global_size(options_);
    if (announced_.moved_to(0, 0) != at.moved_to(0, 0) || lead() < 0 || lead() > horizon_ + slack)
      announced_ = at;
    source_->prefetch(own);
    // Its blocks are small, but those that are announced together come in few requests.
    if (layout_.is_small && options_.world_size == 1 && !whole_epoch_) {
      source_->prefetch(blocks_from(at));
      whole_epoch_ = at.epoch;
    }
    for (; lead() <= horizon_; announced_ = after(announced_)) {
      if (announced_.epoch != whole_epoch_) source_->prefetch(samples(announced_));
    }
  }
  source_->wait_for(own);
  return own;
}

}  // namespace dlrt
