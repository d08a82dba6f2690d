#pragma once

#include <mutex>

#include "checkpoint/format/checkpoint_id.h"
#include "checkpoint/save/writer.h"

namespace dlrt {

/// Uploads this rank's files from staging memory while they are being written to the disk. That is
/// only a head start: whatever does not arrive is uploaded from the disk after the commit, and no
/// file counts until a manifest lists it. Thread safe.
class EarlyUpload {
 public:
  /// It does nothing for a store without `memory_transfers`.
  explicit EarlyUpload(Store& store) : store_(store) {}
  EarlyUpload(const EarlyUpload&) = delete;
  ~EarlyUpload() { cancel(); }

  /// Null if the state does not fit in staging memory, so that training would wait for the network.
  PlainFileListener follow(const CheckpointId& id, const std::shared_ptr<Snapshot>& snapshot);
  /// Ends any upload, and returns once its staging memory is free.
  void cancel();
  /// Waits until that checkpoint's uploads have ended, and returns the bytes that arrived.
  size_t await(const CheckpointId& id, const std::stop_token& stop);

 private:
  struct Current;
  void send(Current& current, const PlainFile& file);

  Store& store_;
  std::mutex mutex_;
  std::shared_ptr<Current> current_;
};

}  // namespace dlrt
