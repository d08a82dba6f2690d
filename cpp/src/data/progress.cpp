#include "data/progress.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <bit>

#include "data/saved_layout.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// A state with no version is of version 1, in which all ranks have the same keys.
constexpr int64_t salted_version = 2;

/// How often a loop on this thread has found that a restore left nothing of a loader's epoch.
thread_local int64_t empty_passes = 0;

}  // namespace

Progress::Progress(const LoaderOptions& options, int64_t length, Stream stream, data::Layout layout)
    : options_(options),
      sharded_(options.world_size > 1),
      own_salt_(sharded_ ? 0 : options.job_rank),
      stream_(std::move(stream)),
      layout_(std::move(layout)),
      mixture_epoch_(EpochSize::of(length, options)),
      length_(length),
      cursor_{.seed = options.seed, .salt = own_salt_},
      version_(salted_version) {}

void Progress::jump_to(int64_t epoch, int64_t position) {
  move_to(epoch, position);
  read_ahead_.note_jump();
  empty_passes_at_start_.reset();
  recent_.clear();
}

void Progress::move_to(int64_t epoch, int64_t position) {
  cursor_ = cursor_.moved_to(epoch, position);
  unfinished_.reset();
  phase_ = Phase::Ready;
  ++jumps_;
}

void Progress::join(const Registration& registration) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(managers_, [](const auto& each) { return each.expired(); });
  managers_.push_back(registration.epoch);
  tensors_of_rows_ = registration.tensors_of_rows;
}

void Progress::tell_managers(std::unique_lock<std::mutex>& lock, OuterLock outer,
                             EpochEvent event) {
  const auto managers = managers_;
  lock.unlock();
  if (outer != nullptr) outer->unlock();
  for (const auto& each : managers) {
    if (const auto tell = each.lock()) (*tell)(this, event);
  }
}

void Progress::exhaust(std::unique_lock<std::mutex>& lock, OuterLock outer) {
  last_epoch_length_ = length_ == unknown_length ? cursor_.position : length_;
  move_to(cursor_.epoch + 1, 0);
  phase_ = Phase::Exhausted;
  read_ahead_.note_epoch_end();
  iteration_ended_ = true;
  count_time();
  tell_managers(lock, outer, EpochEvent::Ended);
}

void Progress::count_time() {
  const Clock::time_point now = Clock::now();
  stats_.seconds += std::chrono::duration<double>(now - std::exchange(counted_until_, now)).count();
}

int64_t Progress::start(OuterLock outer) {
  std::unique_lock lock(mutex_);
  // The first loop after a restore may have been over before it asked this loader, as when another
  // ends a zip. A trainer, which has no manager, may begin an iteration twice.
  const bool was_passed_over =
      empty_passes_at_start_ && cursor_.position > 0 &&
      (empty_passes_at_start_ != empty_passes || (phase_ == Phase::AtEnd && !managers_.empty()));
  if (phase_ == Phase::Running || was_passed_over) jump_to(cursor_.epoch + 1, 0);
  empty_passes_at_start_ = empty_passes;
  if (phase_ != Phase::AtEnd) phase_ = Phase::Ready;
  iteration_ended_ = false;
  counted_until_ = Clock::now();
  const int64_t iteration = ++iteration_;
  tell_managers(lock, outer, cursor_.position == 0 ? EpochEvent::Started : EpochEvent::Resumed);
  return iteration;
}

bool Progress::is_at_end() const {
  const std::scoped_lock lock(mutex_);
  return phase_ == Phase::AtEnd;
}

std::optional<Cursor> Progress::next(int64_t iteration, OuterLock outer) {
  std::unique_lock lock(mutex_);
  if (iteration != iteration_) {
    fail(
        "this iterator is no longer valid, because a new iteration over the same loader has begun. "
        "For a nested loop, create a second loader.");
  }
  if (iteration_ended_) return std::nullopt;
  if (phase_ != Phase::AtEnd) return cursor_;
  ++empty_passes;
  exhaust(lock, outer);
  return std::nullopt;
}

std::optional<int64_t> Progress::advance_micro_batch(int64_t position,
                                                     std::unique_lock<std::mutex>& lock) {
  const auto tell = listener_.lock();
  const uint64_t nodes = at::sequence_number::peek();
  const bool follows_training = std::exchange(autograd_nodes_, nodes) != nodes;
  if (std::exchange(phase_, Phase::Running) == Phase::Running && follows_training && !tell) {
    fail(
        "a loader with a micro_batch_size is being trained on, but MixedPrecision was not given it "
        "as loader=, so its micro-batches would not make one update. Pass it there. To evaluate, "
        "turn gradients off.");
  }
  MicroBatch micro = micro_batch_at(cursor_, position - cursor_.position, options_);
  micro.pass = jumps_;
  if (micro.is_last()) {
    stats_.samples += (uncounted_ += micro.total) / options_.world_size;
    uncounted_ %= options_.world_size;
  }
  unfinished_ = cursor_;
  if (micro.is_last() && !tell) unfinished_.reset();
  cursor_ = cursor_.after({.next = position, .is_last = micro.is_last()});
  // An evaluation over the training loader would count it twice.
  if (tell && micro.samples == 0 && !cursor_.in_lockstep && !at::GradMode::is_enabled())
    return std::nullopt;
  lock.unlock();
  if (tell) (*tell)(micro);
  return micro.number;
}

std::optional<int64_t> Progress::advance(int64_t position, int64_t samples, double seconds) {
  std::unique_lock lock(mutex_);
  reader_ = std::this_thread::get_id();
  stats_.wait_seconds += seconds;
  count_time();
  if (options_.micro_batch_size) return advance_micro_batch(position, lock);
  phase_ = Phase::Running;
  recent_.push_back(cursor_);
  if (std::ssize(recent_) > ReadAhead::most_batches + 1) recent_.pop_front();
  cursor_.position = position;
  last_samples_ = samples;
  // It counts the nodes that autograd has made on this thread.
  const uint64_t nodes = at::sequence_number::peek();
  if (!exhausted_before_) read_ahead_.note_batch(nodes != autograd_nodes_);
  autograd_nodes_ = nodes;
  stats_.samples += samples;
  return options_.rank;
}

void Progress::attach(std::weak_ptr<const Listener> listener, bool in_lockstep, int64_t rank,
                      int64_t size) {
  require(
      options_.micro_batch_size.has_value(),
      "a loader that is given to MixedPrecision needs a global_batch_size and a micro_batch_size");
  require(options_.pad,
          "a loader that is given to MixedPrecision cannot have pad=False. Its "
          "padding is never trained on, so leave the option out.");
  require(options_.rank == rank && options_.world_size == size,
          "the loader is for rank {} of {}, but the model is on rank {} of {}. Create the loader "
          "after the process group, and give it the rank and size of the model's group.",
          options_.rank, options_.world_size, rank, size);
  const std::scoped_lock lock(mutex_);
  listener_ = std::move(listener);
  if (std::exchange(cursor_.in_lockstep, in_lockstep) != in_lockstep) ++jumps_;
}

void Progress::end_global_batch() {
  const std::scoped_lock lock(mutex_);
  unfinished_.reset();
}

void Progress::end_epoch(OuterLock outer) {
  std::unique_lock lock(mutex_);
  if (phase_ == Phase::Ready && cursor_.position > 0) ++empty_passes;
  exhaust(lock, outer);
}

Cursor Progress::upcoming() const {
  const std::scoped_lock lock(mutex_);
  return phase_ == Phase::AtEnd ? cursor_.moved_to(cursor_.epoch + 1, 0) : cursor_;
}

Cursor Progress::cursor() const {
  const std::scoped_lock lock(mutex_);
  return cursor_;
}

int64_t Progress::jumps() const {
  const std::scoped_lock lock(mutex_);
  return jumps_;
}

void Progress::set_epoch(int64_t epoch) {
  require(epoch >= 0, "an epoch must be 0 or more, not {}", epoch);
  const std::scoped_lock lock(mutex_);
  const bool is_there =
      epoch == cursor_.epoch && (phase_ == Phase::Ready || phase_ == Phase::AtEnd);
  if (is_there) return;
  // The weights of before are not kept, so the sources go back only as far as their change.
  if (const auto start = cursor_.mixture_start; start && epoch <= start->epoch)
    cursor_.mixture_start = std::make_shared<MixtureStart>(MixtureStart{epoch, 0, start->taken});
  if (epoch == cursor_.epoch && cursor_.position == 0) return move_to(epoch, 0);
  jump_to(epoch, 0);
}

void Progress::set_length(int64_t length) {
  const std::scoped_lock lock(mutex_);
  length_ = length;
}

LoaderStats Progress::stats(bool reset) {
  const std::scoped_lock lock(mutex_);
  return reset ? std::exchange(stats_, {}) : stats_;
}

void Progress::note_step() {
  std::unique_lock lock(mutex_);
  if (cursor_.turn > 0) {
    fail<CheckpointError>(
        "step() was called between the micro-batches of a global batch, of which ranks have "
        "different numbers. Give MixedPrecision the loader as loader=, and call step() only after "
        "an update.");
  }
  if (phase_ == Phase::Running && read_ahead_.has_fetched() &&
      reader_ != std::this_thread::get_id()) {
    fail<CheckpointError>(
        "a loader in the checkpoint's state is being read on another thread, so dlrt cannot tell "
        "which batches were trained on. Iterate over it directly in the training loop: with "
        "num_workers and device=, it already prefetches.");
  }
  const auto look = read_ahead_.has_fetched() && ++steps_ <= 2 ? tensors_of_rows_ : nullptr;
  const int64_t rows = last_samples_;
  lock.unlock();
  const std::vector<const void*> held = look ? look(rows) : std::vector<const void*>();
  lock.lock();
  if (look && steps_ == 1) held_at_first_step_ = held;
  if (read_ahead_.has_lost_its_wrapper()) {
    warn(
        "the loader resumed at an earlier batch because the previous job seemed to fetch batches "
        "ahead of training, but this job does not. If the previous job only skipped a batch at its "
        "start, one batch is now trained on twice. To look at a batch without consuming it, call "
        "peek().");
  }
  read_ahead_.note_step(/*is_saved=*/look && held != held_at_first_step_);
}

bool Progress::is_unsure() const {
  const std::scoped_lock lock(mutex_);
  return read_ahead_.is_unsure();
}

void Progress::set_ending(bool ending) {
  const std::scoped_lock lock(mutex_);
  is_ending_ = ending;
}

void Progress::set_evaluating(bool evaluating) {
  const std::scoped_lock lock(mutex_);
  const bool exhausted = phase_ == Phase::Exhausted;
  if (evaluating) {
    exhausted_before_ = exhausted;
    return;
  }
  // A loader that the evaluation itself ran through is not one that the next evaluation follows.
  if (exhausted && exhausted_before_ == false) phase_ = Phase::Ready;
  exhausted_before_.reset();
}

Value Progress::state_dict() const {
  std::unique_lock lock(mutex_);
  Cursor at = cursor_;
  int64_t length = phase_ == Phase::AtEnd ? at.position : length_;
  // A resume must come back to the evaluation, so it goes through what is left of the epoch:
  // nothing.
  if (exhausted_before_ == true && phase_ == Phase::Exhausted) {
    at = at.moved_to(at.epoch - 1, last_epoch_length_);
    length = last_epoch_length_;
  }
  // A wrapper has batches that no step has had; or the loop has fetched one and left.
  const bool has_left = is_ending_ && phase_ == Phase::Running && read_ahead_.has_fetched_a_step();
  int64_t back = std::min<int64_t>(read_ahead_.waiting() + (has_left ? 1 : 0), std::ssize(recent_));
  if (back > 0) {
    at = recent_[recent_.size() - back];
    length = length_;
  }
  // Ranks have unlike shares of a global batch, so a resume begins an unfinished one again.
  if (unfinished_) {
    at = *unfinished_;
    back = 1;
  }
  Value::Dict state{
      {"epoch", at.epoch}, {"position", at.position},     {"seed", std::bit_cast<int64_t>(at.seed)},
      {"length", length},  {"shuffle", options_.shuffle}, {"version", version_}};
  if (const ReadAhead::Pace pace = read_ahead_.pace(); pace.ahead > 0)
    state.emplace_back("ahead", Value::List{pace.ahead, pace.batches_a_step});
  if (!layout_.parts.empty())
    state.emplace_back("layout", save_layout(layout_, mixture_epoch_, at));
  lock.unlock();
  if (stream_.save)
    state.emplace_back("stream", stream_.save(at.position != 0 && at.position != length, back));
  return state;
}

std::vector<std::string> Progress::per_rank_keys() const {
  if (sharded_) return {"stream"};
  return {"epoch", "position", "seed", "length", "shuffle", "ahead", "stream", "layout"};
}

std::vector<std::string> Progress::mismatches(const Value& saved) const {
  const auto position = saved.at("position").as<int64_t>();
  const auto length = saved.at("length").as<int64_t>();
  if (saved.at("epoch").as<int64_t>() < 0 || position < 0 ||
      (position > length && length != unknown_length)) {
    return {"The saved epoch or position is out of range."};
  }
  if (const Value* version = saved.find("version");
      version != nullptr && version->as<int64_t>() > salted_version)
    return {"It was saved by a newer version of dlrt. Upgrade dlrt."};
  const bool inside = position != 0 && position != length;
  if (const auto why = layout_mismatch(saved.find("layout"), layout_, inside)) return {*why};
  const Value* stream = saved.find("stream");
  if (stream != nullptr && stream_.mismatches) return stream_.mismatches(*stream, inside);
  if (!inside) return {};  // Between epochs, the data may change.
  if (stream != nullptr || stream_.mismatches) {
    return {
        "It was saved in the middle of an epoch, and a custom sampler or an iterable dataset has "
        "since been added or removed. Use the same sampler and kind of dataset, or leave the "
        "loader out of the restore."};
  }
  if (const std::scoped_lock lock(mutex_); length != length_ && !layout_.is_mixture) {
    return {
        fmt::format("It was saved in the middle of an epoch of {} samples, but the dataset now has "
                    "{}. Use the same dataset, or leave the loader out of the restore.",
                    length, length_)};
  }
  if (saved.at("shuffle").as<bool>() != options_.shuffle) {
    return {
        "It was saved in the middle of an epoch with a different shuffle setting. Use the same "
        "setting, or leave the loader out of the restore."};
  }
  return {};
}

void Progress::load_state_dict(const Value& state) {
  if (const auto problems = mismatches(state); !problems.empty()) {
    fail("cannot load the loader's state: {}", problems.front());
  }
  if (const Value* stream = state.find("stream"); stream != nullptr && stream_.load) {
    stream_.load(*stream);
  }
  const std::scoped_lock lock(mutex_);
  const auto position = state.at("position").as<int64_t>();
  const bool at_end = position > 0 && (position == state.at("length").as<int64_t>() ||
                                       (layout_.is_mixture && position >= length_));
  cursor_.seed = std::bit_cast<uint64_t>(state.at("seed").as<int64_t>());
  const Value* version = state.find("version");
  version_ = version != nullptr ? version->as<int64_t>() : 1;
  cursor_.salt = version_ >= salted_version ? own_salt_ : 0;
  jump_to(state.at("epoch").as<int64_t>(), at_end && length_ > 0 ? length_ : position);
  cursor_.mixture_start = load_mixture_start(state.find("layout"), layout_, mixture_epoch_,
                                             cursor_.moved_to(cursor_.epoch, position), cursor_);
  if (const Value* ahead = state.find("ahead")) {
    const auto& numbers = ahead->as<Value::List>();
    read_ahead_.assume(
        {std::clamp<int64_t>(numbers.at(0).as<int64_t>(), 0, ReadAhead::most_batches),
         numbers.at(1).as<int64_t>()});
  } else if (version != nullptr && (cursor_.epoch > 0 || position > 0)) {
    read_ahead_.assume({});
  }
  if (at_end) phase_ = Phase::AtEnd;
}

}  // namespace dlrt
