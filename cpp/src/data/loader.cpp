#include "dlrt/loader.h"

#include "data/batch_planner.h"
#include "data/iteration.h"
#include "data/prefetcher.h"
#include "support/report.h"

namespace dlrt {

struct DataLoader::Impl final : BatchReader {
  Impl(std::shared_ptr<const data::Source> given, const LoaderOptions& chosen)
      : source(std::move(given)),
        options(validated(chosen)),
        length(source->size()),
        planner(source, options),
        progress(options, length, {}, planner.layout()),
        transfer(options),
        prefetcher([this](const Cursor& at) { return make(at); },
                   [this](const Cursor& at) { return planner.after(at); }, options.num_workers,
                   options.num_workers * options.prefetch_factor) {}

  Batch make(const Cursor& at) { return transfer.read(*source, planner.prepare(at)); }

  void seek(const Cursor& to) override { unread = to; }
  std::optional<Item> read() override {
    return take([&] { return std::optional(prefetcher.get(unread)); });
  }
  std::optional<Item> try_read() override {
    return take([&] { return prefetcher.try_get(unread); });
  }
  std::optional<Item> take(const auto& get) {
    const std::optional<Slice> own = planner.slice(unread);
    std::optional<Batch> batch = own ? get() : std::nullopt;
    if (!own || !batch) return std::nullopt;
    unread = unread.after(*own);
    return Item{own->next, own->count, *std::move(batch)};
  }
  void deliver(Batch tensors) override {
    source->finish(tensors);
    delivered = std::move(tensors);
  }

  const std::shared_ptr<const data::Source> source;
  const LoaderOptions options;
  const int64_t length;
  BatchPlanner planner;

  std::mutex mutex;  ///< Keeps the cursor still while a batch is being fetched.
  Progress progress;
  BatchTransfer transfer;
  Cursor unread;
  Batch delivered;
  uint64_t delivered_key = 0;
  Iteration iteration{progress, transfer};
  Prefetcher prefetcher;  // Last, since its threads use the rest.
};

DataLoader::DataLoader(std::shared_ptr<const data::Source> source, const LoaderOptions& options) {
  require(source != nullptr, "a DataLoader needs a source");
  impl_ = std::make_unique<Impl>(std::move(source), options);
}

DataLoader::~DataLoader() = default;

int64_t DataLoader::start() {
  std::unique_lock lock(impl_->mutex);
  return impl_->progress.start(&lock);
}

std::optional<Batch> DataLoader::next(int64_t iteration) {
  std::unique_lock lock(impl_->mutex);
  if (!impl_->iteration.next(iteration, *impl_, &lock)) return std::nullopt;
  impl_->delivered_key = impl_->iteration.key();
  return std::move(impl_->delivered);
}

Batch DataLoader::peek() {
  const std::scoped_lock lock(impl_->mutex);
  if (size() == 0) fail("the loader has no batch: its dataset has {} samples", impl_->length);
  impl_->transfer.connect();
  const Cursor at = impl_->planner.settled(impl_->progress.upcoming());
  impl_->delivered_key = upcoming_key(at, impl_->length, impl_->options);
  impl_->deliver(impl_->transfer.receive(impl_->transfer.send(impl_->make(at))));
  return std::move(impl_->delivered);
}

uint64_t DataLoader::batch_key() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->delivered_key;
}

int64_t DataLoader::size() const {
  return batch_count(impl_->length, impl_->options, impl_->progress.cursor().in_lockstep);
}

int64_t DataLoader::steps_per_epoch() const {
  return step_count(impl_->length, impl_->options);
}

void DataLoader::attach(std::weak_ptr<const Listener> listener, bool in_lockstep, int64_t rank,
                        int64_t size) {
  impl_->progress.attach(std::move(listener), in_lockstep, rank, size);
}

void DataLoader::end_global_batch() {
  impl_->progress.end_global_batch();
}

int64_t DataLoader::epoch() const {
  return impl_->progress.cursor().epoch;
}

int64_t DataLoader::position() const {
  return impl_->progress.cursor().position;
}

void DataLoader::set_epoch(int64_t epoch) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->progress.set_epoch(epoch);
}

LoaderStats DataLoader::stats(bool reset) {
  return impl_->progress.stats(reset);
}

std::vector<std::string> DataLoader::per_rank_keys() const {
  return impl_->progress.per_rank_keys();
}

void DataLoader::join(const Registration& registration) {
  impl_->progress.join(registration);
}

void DataLoader::note_step() {
  impl_->progress.note_step();
}

void DataLoader::set_ending(bool ending) {
  impl_->progress.set_ending(ending);
}

bool DataLoader::is_unsure() const {
  return impl_->progress.is_unsure();
}

void DataLoader::set_evaluating(bool evaluating) {
  impl_->progress.set_evaluating(evaluating);
}

Value DataLoader::state_dict() const {
  return impl_->progress.state_dict();
}

std::vector<std::string> DataLoader::mismatches(const Value& saved) const {
  return impl_->progress.mismatches(saved);
}

void DataLoader::load_state_dict(const Value& state) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->progress.load_state_dict(state);
}

}  // namespace dlrt
