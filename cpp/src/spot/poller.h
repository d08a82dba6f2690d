#pragma once

#include <functional>
#include <set>

#include "spot/metadata_client.h"
#include "spot/notices.h"

namespace dlrt {

/// Asks the metadata service about every topic, and paces itself. For one thread at a time.
class Poller {
 public:
  using Seconds = std::chrono::duration<double>;

  Poller(Endpoint endpoint, Seconds interval, WallClock::duration grace)
      : client_(std::move(endpoint)), interval_(interval), grace_(grace) {}

  /// Posts each notice found, gives up early once `wanted` is false, and returns how long to wait
  /// before the next poll.
  Seconds poll(const std::function<void(const Notice&)>& post, const std::function<bool()>& wanted);

 private:
  Seconds after_failure(const MetadataClient::Answer& answer);

  MetadataClient client_;
  Seconds interval_;
  WallClock::duration grace_;
  int failures_ = 0;  ///< Polls in a row.
  std::set<Notice::Kind> unreadable_;
};

}  // namespace dlrt
