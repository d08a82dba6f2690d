#include "data/iteration.h"

#include <chrono>

namespace dlrt {

std::optional<Iteration::Sent> Iteration::send(std::optional<BatchReader::Item> item) {
  if (!item) return std::nullopt;
  DeviceFeed::Upload upload = transfer_.send(std::move(item->tensors));
  return Sent{*std::move(item), std::move(upload)};
}

bool Iteration::next(int64_t token, Progress::OuterLock outer) {
  while (const std::optional<Cursor> cursor = progress_.next(token, outer)) {
    const auto began = std::chrono::steady_clock::now();
    const std::pair place(token, progress_.jumps());
    // It stays empty after an error, so that another call tries the same batch again.
    if (std::exchange(place_, std::nullopt) != place) {
      ahead_.reset();
      transfer_.connect();
      reader_.seek(*cursor);
    }
    std::optional<Sent> sent = ahead_ ? std::exchange(ahead_, std::nullopt) : send(reader_.read());
    if (!sent) {
      progress_.end_epoch(outer);
      break;
    }
    if (transfer_.feeds()) ahead_ = send(reader_.try_read());
    // What follows may wait for the device, which is no wait for data.
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    reader_.deliver(transfer_.receive(std::move(sent->upload)));
    place_ = place;
    if (!sent->item.is_batch) continue;
    progress_.advance(sent->item.position, sent->item.samples, waited.count());
    return true;
  }
  return false;
}

}  // namespace dlrt
