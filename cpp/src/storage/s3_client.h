#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <stop_token>
#include <string>
#include <vector>

#include "dlrt/store.h"

namespace dlrt {

/// The helper process that talks to S3: python/_dlrt_tools/s3/server.py. It starts at the first
/// call, again after it has died, and ends with this object or this process. Thread safe.
///
/// Each call sends the helper one end of a new socket pair. On it go a request and a reply, each a
/// count and then that many byte strings behind their lengths. The first of those is JSON. Before
/// the reply come the chunks of a download, each behind its length, and then a zero. Hanging up
/// cancels the call.
class S3Client {
 public:
  struct Message {
    nlohmann::json head;
    std::vector<std::string> blobs;

    // In a request. These bytes go behind it, and those come before the reply.
    MemoryTransfers::Source stream_out;
    size_t stream_bytes = 0;
    std::span<std::byte> stream_in;

    bool was_repeated = false;  ///< In a reply: the helper died during a first attempt.
  };

  /// The one for the environment variables as they are now.
  static std::shared_ptr<S3Client> current();

  S3Client(std::string python, std::vector<std::string> variables)
      : python_(std::move(python)), variables_(std::move(variables)) {}
  S3Client(const S3Client&) = delete;
  ~S3Client();

  /// Returns the reply, whose head is the result. Throws `Unwritable` or `CheckpointError`.
  Message call(const Message& request, const std::stop_token& stop);

 private:
  class Helper;

  /// Starts one if there is none, or if it is `dead`.
  std::shared_ptr<Helper> helper(const Helper* dead = nullptr);

  const std::string python_;
  const std::vector<std::string> variables_;
  std::mutex mutex_;
  std::shared_ptr<Helper> helper_;
};

}  // namespace dlrt
