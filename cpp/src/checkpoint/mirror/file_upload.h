#pragma once

#include "checkpoint/run/run_directory.h"
#include "storage/stores.h"

namespace dlrt {

/// Some of a checkpoint's files, for whichever disk has them. With none, it only waits for each
/// rank's `EarlyUpload`.
struct SendRequest {
  CheckpointId id;
  Keys lacking;
  Keys doubted;  ///< A mirror in a directory has these. They are sent only if they prove damaged.
};

struct Sent {
  size_t files = 0;  ///< That this disk answers for, whether or not they had to be sent.
  size_t bytes = 0;
  std::string damage;  ///< Why a file of this disk was not fit to send.
};

/// Uploads those that the run's disk has, once they have been checked against their hashes.
Sent send_files(Store& store, const RunDirectory& run, const SendRequest& request,
                const std::stop_token& stop);

}  // namespace dlrt
