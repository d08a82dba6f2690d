#pragma once

#include <c10/util/FunctionRef.h>

#include "data/batch_transfer.h"
#include "data/progress.h"

namespace dlrt {

/// Makes an epoch's batches in order, from a native source or from Python's workers.
class BatchReader {
 public:
  struct Item {
    int64_t position = 0;  ///< Where its global batch ends.
    int64_t samples = 0;
    Batch tensors;
    bool is_batch =
        true;  ///< If not, it only marks something for the reader, such as a stream's end.
  };

  virtual ~BatchReader() = default;

  /// Goes on from there, and forgets what it has read and not delivered.
  virtual void seek(const Cursor& cursor) = 0;
  /// Nothing at the end of the epoch.
  virtual std::optional<Item> read() = 0;
  /// The same ahead of its turn. It may give nothing, and it leaves an item's error for `read`.
  virtual std::optional<Item> try_read() = 0;
  /// The oldest item that has been read goes to the loop, with these tensors in place of its own.
  virtual void deliver(Batch tensors) = 0;
  /// Runs work that may wait for a device or a manager. Python's reader releases the GIL for it.
  virtual void run_blocking(c10::function_ref<void()> work) { work(); }
};

/// Brings a reader's batches to the device and the loop, and keeps `Progress` in step. For an
/// accelerator, it sends each batch while the one before is in use. For one thread at a time.
class Iteration {
 public:
  Iteration(Progress& progress, BatchTransfer& transfer)
      : progress_(progress), transfer_(transfer) {}

  /// Delivers one batch, or returns false at the end of the epoch. `token` is `Progress::start`'s,
  /// and `reader` must be the same for as long as that is.
  bool next(int64_t token, BatchReader& reader, Progress::OuterLock outer = nullptr);
  /// The `batch_key` of the batch that was delivered last.
  uint64_t key() const { return batch_key(delivered_at_, delivered_part_); }
  /// The reader has lost its place, and must be sent there again.
  void interrupt() { place_.reset(); }

 private:
  struct Sent {
    BatchReader::Item item;
    DeviceFeed::Upload upload;
  };

  std::optional<Cursor> next_cursor(int64_t token, BatchReader& reader, Progress::OuterLock outer);
  std::optional<Sent> send(BatchReader& reader, std::optional<BatchReader::Item> item);
  Batch receive(BatchReader& reader, DeviceFeed::Upload upload);

  Progress& progress_;
  BatchTransfer& transfer_;
  /// The token and the count of jumps for which the reader is where the cursor is.
  std::optional<std::pair<int64_t, int64_t>> place_;
  std::optional<Sent> ahead_;
  Cursor delivered_at_;
  int64_t delivered_part_ = 0;
};

}  // namespace dlrt
