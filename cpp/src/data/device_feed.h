#pragma once

#include <deque>

#include "dlrt/loader.h"
#include "support/device.h"

namespace dlrt {

/// Carries batches to an accelerator on a side stream. For one thread at a time.
class DeviceFeed {
 public:
  /// A batch that may still be on its way.
  struct Upload {
    Batch batch;
    Marker arrival;
  };

  explicit DeviceFeed(c10::Device device);

  /// Begins the copy. The host's tensors may be let go at once: torch's pinned pool holds a buffer
  /// back until its copy has ended, and any other has been read when this returns.
  Upload send(const Batch& host) const;
  /// The batch, fit to use on this thread's current stream.
  Batch receive(Upload upload);

 private:
  c10::Device device_;
  SideStreams side_;
  std::deque<Marker> received_;  ///< Of the last few batches, on the streams that took them.
};

}  // namespace dlrt
