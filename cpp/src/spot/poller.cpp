#include "spot/poller.h"

#include <algorithm>

#include "support/report.h"

namespace dlrt {

Poller::Seconds Poller::poll(const std::function<void(const Notice&)>& post,
                             const std::function<bool()>& wanted) {
  using Status = MetadataClient::Answer::Status;
  for (const Topic& topic : topics) {
    if (!wanted()) break;
    const MetadataClient::Answer answer = client_.get(topic.path);
    if (answer.status == Status::Absent) continue;
    if (answer.status != Status::Found) return after_failure(answer);
    try {
      if (const auto notice = read_notice(topic.kind, answer.text, WallClock::now(), grace_)) {
        post(*notice);
      }
    } catch (const Error& error) {
      if (unreadable_.insert(topic.kind).second) {
        warn("ignoring the metadata service's answer for {}: {}", topic.path, error.what());
      }
    }
  }
  failures_ = 0;
  return interval_;
}

Poller::Seconds Poller::after_failure(const MetadataClient::Answer& answer) {
  if (++failures_ == 3) {
    warn("spot notices may be missed. The metadata service at {} cannot be read: {}",
         client_.address(), answer.text);
  }
  if (answer.status != MetadataClient::Answer::Status::Busy) return interval_;
  // A notice gives two minutes, so backing off must stay well short of that.
  const Seconds longest = std::max(interval_, Seconds(16));
  return std::min(interval_ * (1 << std::min(failures_, 3)), longest);
}

}  // namespace dlrt
