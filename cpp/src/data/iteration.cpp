#include "data/iteration.h"

#include <chrono>

namespace dlrt {

std::optional<Cursor> Iteration::next_cursor(int64_t token, BatchReader& reader,
                                             Progress::OuterLock outer) {
  std::optional<Cursor> cursor;
  const auto ask = [&] { cursor = progress_.next(token, outer); };
  progress_.is_at_end() ? reader.run_blocking(ask)
                        : ask();  // Only an epoch's end reaches a manager.
  return cursor;
}

std::optional<Iteration::Sent> Iteration::send(BatchReader& reader,
                                               std::optional<BatchReader::Item> item) {
  if (!item) return std::nullopt;
  Sent sent{*std::move(item)};
  if (!sent.item.tensors.empty())
    reader.run_blocking([&] { sent.upload = transfer_.send(std::move(sent.item.tensors)); });
  return sent;
}

Batch Iteration::receive(BatchReader& reader, DeviceFeed::Upload upload) {
  Batch batch;
  if (!upload.batch.empty())
    reader.run_blocking([&] { batch = transfer_.receive(std::move(upload)); });
  return batch;
}

bool Iteration::next(int64_t token, BatchReader& reader, Progress::OuterLock outer) {
  while (const std::optional<Cursor> cursor = next_cursor(token, reader, outer)) {
    const auto began = std::chrono::steady_clock::now();
    const std::pair place(token, progress_.jumps());
    // It stays empty after an error, so that another call tries the same batch again.
    if (std::exchange(place_, std::nullopt) != place) {
      ahead_.reset();
      reader.run_blocking([&] { transfer_.connect(); });
      reader.seek(*cursor);
    }
    std::optional<Sent> sent =
        ahead_ ? std::exchange(ahead_, std::nullopt) : send(reader, reader.read());
    if (!sent) {
      reader.run_blocking([&] { progress_.end_epoch(outer); });
      break;
    }
    if (transfer_.feeds()) ahead_ = send(reader, reader.try_read());
    // What follows may wait for the device, which is no wait for data.
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    reader.deliver(receive(reader, std::move(sent->upload)));
    place_ = place;
    if (!sent->item.is_batch) continue;
    delivered_at_ = *cursor;
    const auto part = progress_.advance(sent->item.position, sent->item.samples, waited.count());
    if (!part) continue;
    delivered_part_ = *part;
    return true;
  }
  return false;
}

}  // namespace dlrt
