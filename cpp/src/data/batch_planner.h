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
  std::optional<Slice> slice(const Cursor& at) const { return slice_at(at, length_, options_); }
  /// `at`, or the start of the next epoch if nothing is left of this one.
  Cursor settled(const Cursor& at) const { return slice(at) ? at : at.moved_to(at.epoch + 1, 0); }
  Cursor after(const Cursor& at) const;
  /// The samples of the batch at `at`. It has the source download what comes from there on, and
  /// waits for that batch's own part; but not for the first, which is quicker to read by itself.
  std::vector<data::Sample> prepare(const Cursor& at);

 private:
  std::vector<data::Sample> samples(const Cursor& at) const;
  /// A sample of each block, from the window of `at` to the end of the epoch.
  std::vector<data::Sample> blocks_from(const Cursor& at) const;

  const std::shared_ptr<const data::Source> source_;
  const LoaderOptions options_;
  const int64_t length_;
  const data::Layout layout_;
  int64_t horizon_ = 0;  ///< In positions. 0 for a local source.

  std::mutex mutex_;
  bool has_begun_ = false;
  std::optional<int64_t> whole_epoch_;  ///< One whose every block has been announced.
  Cursor announced_;                    ///< The first batch that the source has not been told of.
};

}  // namespace dlrt
