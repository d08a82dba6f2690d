#include "checkpoint/mirror/early_upload.h"

#include <condition_variable>
#include <deque>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr size_t files_at_once = 4;

}  // namespace

struct EarlyUpload::Current {
  CheckpointId id;
  std::shared_ptr<Snapshot> snapshot;
  std::stop_source stop;
  std::mutex marking;
  bool is_marked = false;

  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<PlainFile> waiting;
  size_t unfinished = 0;
  size_t arrived_bytes = 0;
  std::vector<std::jthread> threads;
};

PlainFileListener EarlyUpload::follow(const CheckpointId& id,
                                      const std::shared_ptr<Snapshot>& snapshot) {
  cancel();
  if (store_.memory_transfers() == nullptr || !snapshot->may_lend()) return nullptr;
  const auto current = std::make_shared<Current>();
  current->id = id;
  current->snapshot = snapshot;
  const auto serve = [this, own = current.get()] {
    std::unique_lock lock(own->mutex);
    while (own->changed.wait(lock, own->stop.get_token(), [&] { return !own->waiting.empty(); }) &&
           !own->stop.stop_requested()) {
      const PlainFile file = std::move(own->waiting.front());
      own->waiting.pop_front();
      lock.unlock();
      bool has_arrived = true;
      try {
        send(*own, file);
      } catch (const std::exception&) {
        has_arrived = false;  // The upload from the disk reports any lasting failure.
        own->stop.request_stop();
        own->snapshot->end_loan();
      }
      lock.lock();
      own->arrived_bytes += has_arrived ? file.bytes : 0;
      --own->unfinished;
      own->changed.notify_all();
    }
    own->unfinished -= std::exchange(own->waiting, {}).size();
    own->changed.notify_all();
  };
  for (size_t i = 0; i < files_at_once; ++i)
    current->threads.push_back(start_thread("dlrt-stream", serve));
  const std::scoped_lock lock(mutex_);
  current_ = current;
  return [current](PlainFile file) {
    const std::scoped_lock held(current->mutex);
    if (current->stop.stop_requested()) return;
    current->snapshot->lend(file.first_piece, file.end_piece);
    current->waiting.push_back(std::move(file));
    ++current->unfinished;
    current->changed.notify_all();
  };
}

void EarlyUpload::send(Current& current, const PlainFile& file) {
  const std::stop_token stop = current.stop.get_token();
  // First, so that the files of a save that never commits can be pruned.
  if (const std::scoped_lock lock(current.marking); !current.is_marked) {
    store_.put({{.key = key_of(current.id, uploaded_name), .text = "\n"}}, stop);
    current.is_marked = true;
  }
  std::optional<size_t> piece;
  std::shared_ptr<std::byte> slab;
  const auto next = [&]() -> std::span<const std::byte> {
    slab.reset();
    const std::optional<size_t> index = std::exchange(piece, piece ? *piece + 1 : file.first_piece);
    if (!index) return std::as_bytes(std::span(file.header));
    slab = current.snapshot->borrow(*index);
    if (!slab) fail("the upload was cancelled");
    return {slab.get(), current.snapshot->pieces()[*index].bytes};
  };
  store_.memory_transfers()->put_from(key_of(current.id, file.name), file.bytes, next, stop);
}

void EarlyUpload::cancel() {
  const std::scoped_lock lock(mutex_);
  if (!current_) return;
  current_->stop.request_stop();
  current_->snapshot->end_loan();
  current_->threads.clear();
}

size_t EarlyUpload::await(const CheckpointId& id, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Current> current = current_;
  lock.unlock();
  if (!current || current->id != id) return 0;
  std::unique_lock held(current->mutex);
  if (!current->changed.wait(held, stop, [&] { return current->unfinished == 0; }))
    fail("the upload was cancelled");
  return current->arrived_bytes;
}

}  // namespace dlrt
