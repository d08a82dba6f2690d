#include "dlrt/loader.h"

#include <ATen/DeviceAccelerator.h>

#include <bit>

#include "data/buffer_pool.h"
#include "data/device_feed.h"
#include "data/order.h"
#include "data/prefetcher.h"
#include "support/report.h"

namespace dlrt {
namespace {

LoaderOptions validated(const LoaderOptions& options) {
  const auto within = [](std::string_view name, int64_t value, int64_t least, int64_t most) {
    require(value >= least && value <= most, "{} must be from {} to {}, not {}", name, least, most,
            value);
  };
  within("batch_size", options.batch_size, 1, int64_t{1} << 40);
  within("world_size", options.world_size, 1, 1 << 20);
  within("rank", options.rank, 0, options.world_size - 1);
  within("num_workers", options.num_workers, 0, 1024);
  within("prefetch_factor", options.prefetch_factor, 1, 1024);
  return options;
}

}  // namespace

struct DataLoader::Impl {
  Impl(std::shared_ptr<const data::Source> given, const LoaderOptions& chosen)
      : source(std::move(given)),
        options(validated(chosen)),
        length(source->size()),
        cursor{.seed = options.seed},
        prefetcher([this](const Cursor& at) { return make(at); },
                   [this](const Cursor& at) { return after(at); }, options.num_workers,
                   options.num_workers * options.prefetch_factor) {
    const size_t spare = options.num_workers * options.prefetch_factor + 3;
    for (data::Field& field : source->fields()) {
      pools.push_back(std::make_shared<BufferPool>(std::move(field),
                                                   std::min(options.batch_size, length), spare));
    }
  }

  std::optional<Slice> slice(const Cursor& at) const {
    return slice_at(at.position, length, options);
  }

  /// `at`, or the start of the next epoch if nothing is left of this one.
  Cursor settled(const Cursor& at) const {
    return slice(at) ? at : Cursor{at.seed, at.epoch + 1, 0};
  }

  Cursor after(const Cursor& at) const {
    return settled({at.seed, at.epoch, slice(at).value_or(Slice{.next = length}).next});
  }

  Batch make(const Cursor& at) const {
    const Slice share = slice(at).value_or(Slice{});
    const Order order(length, at.seed, at.epoch, options.shuffle);
    std::vector<data::Sample> samples(share.count);
    for (int64_t i = 0; i < share.count; ++i) samples[i] = order.at(share.begin + i);

    Batch batch;
    std::vector<std::byte*> buffers;
    for (const auto& pool : pools) {
      batch.push_back(pool->take(share.count, pinner ? &*pinner : nullptr));
      buffers.push_back(static_cast<std::byte*>(batch.back().mutable_data_ptr()));
    }
    source->read(samples, buffers);
    return batch;
  }

  /// Not at construction, since the program may choose its current device after that.
  void connect() {
    const c10::Device device = options.device;
    if (feed || device.is_cpu() || !at::isAccelerator(device.type())) return;
    const int count = at::getAccelerator() == device.type() ? at::accelerator::deviceCount() : 0;
    require(std::max<int>(device.index(), 0) < count,
            "the loader's device is {}, but torch sees {} of that kind. Pass "
            "device=dlrt.init().device.",
            device.str(), count);
    pinner.emplace(with_index(device), "the loader's batches");
    feed.emplace(with_index(device));
  }

  Batch delivered(Batch batch) {
    if (feed) return feed->receive(feed->send(batch));
    if (!options.device.is_cpu()) {
      for (at::Tensor& tensor : batch) tensor = tensor.to(options.device);
    }
    return batch;
  }

  /// The batch at the cursor. On an accelerator, the one after it is sent on its way too.
  Batch fetch() {
    if (!feed) return delivered(prefetcher.get(cursor));
    auto sent = std::exchange(ahead, std::nullopt);
    if (!sent || sent->first != cursor) sent.emplace(cursor, feed->send(prefetcher.get(cursor)));
    const Cursor following = after(cursor);
    if (const auto host = prefetcher.try_get(following))
      ahead.emplace(following, feed->send(*host));
    return feed->receive(std::move(sent->second));
  }

  void move_to(int64_t epoch, int64_t position) {
    cursor.epoch = epoch;
    cursor.position = position;
    phase = Phase::Ready;
  }

  const std::shared_ptr<const data::Source> source;
  const LoaderOptions options;
  const int64_t length;
  std::vector<std::shared_ptr<BufferPool>> pools;
  mutable std::optional<Pinner> pinner;
  std::optional<DeviceFeed> feed;
  std::optional<std::pair<Cursor, DeviceFeed::Upload>> ahead;

  enum class Phase {
    Ready,      ///< The next iteration goes on from the cursor.
    Running,    ///< An iteration has handed out batches, and has not reached its end.
    Exhausted,  ///< As `Ready`, and the epoch before the cursor's has only just ended.
  };

  std::mutex mutex;
  Cursor cursor;
  Phase phase = Phase::Ready;
  int64_t iteration = 0;
  bool iteration_ended = false;
  /// While evaluating: whether the loader's epoch had just ended when the evaluation began.
  std::optional<bool> exhausted_before;

  Prefetcher prefetcher;  // Last, since its threads use the rest.
};

DataLoader::DataLoader(std::shared_ptr<const data::Source> source, const LoaderOptions& options) {
  require(source != nullptr, "a DataLoader needs a source");
  impl_ = std::make_unique<Impl>(std::move(source), options);
}

DataLoader::~DataLoader() = default;

int64_t DataLoader::start() {
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->phase == Impl::Phase::Running) impl_->move_to(impl_->cursor.epoch + 1, 0);
  impl_->phase = Impl::Phase::Ready;
  impl_->iteration_ended = false;
  return ++impl_->iteration;
}

std::optional<Batch> DataLoader::next(int64_t iteration) {
  const std::scoped_lock lock(impl_->mutex);
  if (iteration != impl_->iteration) {
    fail("another iteration over this loader has begun. For a nested loop, make a second loader.");
  }
  if (impl_->iteration_ended) return std::nullopt;
  const std::optional<Slice> slice = impl_->slice(impl_->cursor);
  if (!slice) {
    impl_->move_to(impl_->cursor.epoch + 1, 0);
    impl_->phase = Impl::Phase::Exhausted;
    impl_->iteration_ended = true;
    return std::nullopt;
  }
  impl_->connect();
  Batch batch = impl_->fetch();
  impl_->cursor.position = slice->next;
  impl_->phase = Impl::Phase::Running;
  return batch;
}

Batch DataLoader::peek() {
  const std::scoped_lock lock(impl_->mutex);
  if (size() == 0) fail("the loader has no batch: its dataset has {} samples", impl_->length);
  impl_->connect();
  return impl_->delivered(impl_->make(impl_->settled(impl_->cursor)));
}

int64_t DataLoader::size() const {
  return batch_count(impl_->length, impl_->options);
}

int64_t DataLoader::epoch() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->cursor.epoch;
}

int64_t DataLoader::position() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->cursor.position;
}

void DataLoader::set_epoch(int64_t epoch) {
  require(epoch >= 0, "an epoch must be 0 or more, not {}", epoch);
  const std::scoped_lock lock(impl_->mutex);
  if (epoch != impl_->cursor.epoch || impl_->phase != Impl::Phase::Ready) impl_->move_to(epoch, 0);
}

void DataLoader::set_evaluating(bool evaluating) {
  const std::scoped_lock lock(impl_->mutex);
  const bool exhausted = impl_->phase == Impl::Phase::Exhausted;
  if (evaluating) {
    impl_->exhausted_before = exhausted;
    return;
  }
  // A loader that the evaluation itself ran through is not one that the next evaluation follows.
  if (exhausted && impl_->exhausted_before == false) impl_->phase = Impl::Phase::Ready;
  impl_->exhausted_before.reset();
}

Value DataLoader::state_dict() const {
  const std::scoped_lock lock(impl_->mutex);
  Cursor at = impl_->cursor;
  // A resume must come back to the evaluation, so it goes through what is left of the epoch:
  // nothing.
  if (impl_->exhausted_before == true && impl_->phase == Impl::Phase::Exhausted) {
    at = {at.seed, at.epoch - 1, impl_->length};
  }
  return Value::Dict{{"epoch", at.epoch},
                     {"position", at.position},
                     {"seed", std::bit_cast<int64_t>(at.seed)},
                     {"length", impl_->length},
                     {"shuffle", impl_->options.shuffle}};
}

std::vector<std::string> DataLoader::mismatches(const Value& saved) const {
  const auto position = saved.at("position").as<int64_t>();
  const auto length = saved.at("length").as<int64_t>();
  if (saved.at("epoch").as<int64_t>() < 0 || position < 0 || position > length) {
    return {"The epoch or the position is out of range."};
  }
  if (position == 0 || position == length) return {};  // Between epochs, the data may change.
  if (length != impl_->length) {
    return {fmt::format("It stopped inside an epoch of {} samples, and the dataset now has {}.",
                        length, impl_->length)};
  }
  if (saved.at("shuffle").as<bool>() != impl_->options.shuffle) {
    return {"It stopped inside an epoch, and shuffle has changed since."};
  }
  return {};
}

void DataLoader::load_state_dict(const Value& state) {
  if (const auto problems = mismatches(state); !problems.empty()) {
    fail("cannot load the loader's state: {}", problems.front());
  }
  const std::scoped_lock lock(impl_->mutex);
  const auto position = state.at("position").as<int64_t>();
  const bool at_end = position > 0 && position == state.at("length").as<int64_t>();
  impl_->cursor.seed = std::bit_cast<uint64_t>(state.at("seed").as<int64_t>());
  impl_->move_to(state.at("epoch").as<int64_t>(), at_end ? impl_->length : position);
}

}  // namespace dlrt
