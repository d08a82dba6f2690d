#pragma once

#include <mutex>

#include "data/stream_order.h"

namespace dlrt {

/// Says which samples of a source make each of a rank's batches, and tells a source that streams
/// which are coming. Thread safe.
class BatchPlanner {
 public:
  BatchPlanner(std::shared_ptr<const data::Source> source, const LoaderOptions& options);

  const data::Layout& layout() const { return layout_; }
  std::optional<Slice> slice(const Cursor& at) const {
    return slice_at(at.position, length_, options_);
  }
  /// `at`, or the start of the next epoch if nothing is left of this one.
  Cursor settled(const Cursor& at) const { return slice(at) ? at : at.moved_to(at.epoch + 1, 0); }
  Cursor after(const Cursor& at) const;
  std::vector<data::Sample> samples(const Cursor& at) const;

  /// Has the source download what comes from `at` on, and waits for that batch's own part of it.
  /// Leave it out for the first batch, which is quicker to read by itself.
  void read_ahead(const Cursor& at);

 private:
  const std::shared_ptr<const data::Source> source_;
  const LoaderOptions options_;
  const int64_t length_;
  const data::Layout layout_;
  int64_t horizon_ = 0;  ///< In positions. 0 for a local source.

  std::mutex mutex_;
  Cursor announced_;  ///< The first batch that the source has not been told of.
};

}  // namespace dlrt
