#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "data/read_ahead.h"
#include "data/stream_order.h"
#include "dlrt/loader.h"

namespace dlrt {

/// How far a loader has got: its epoch, its position, and the life of an iteration. This is all of
/// a loader that is saved, whatever makes its batches. Thread safe.
class Progress final : public Stateful, public MicroBatchLoader {
 public:
  /// The length of an epoch that ends when a sampler or an iterable says so.
  static constexpr int64_t unknown_length = -1;

  /// What such an order needs saved besides. `inside` is false between epochs. It is saved as it
  /// was before the last `back` batches.
  struct Stream {
    std::function<Value(bool inside, int64_t back)> save;
    std::function<void(const Value& saved)> load;
    std::function<std::vector<std::string>(const Value& saved, bool inside)> mismatches;
  };

  Progress(const LoaderOptions& options, int64_t length, Stream stream = {},
           data::Layout layout = {});

  /// A lock of the caller's, which is let go before a manager is told of an epoch's start or end.
  using OuterLock = std::unique_lock<std::mutex>*;

  /// Begins an iteration, and returns its token.
  int64_t start(OuterLock outer = nullptr);
  /// Where the iteration's next batch starts. If a restore left nothing of the epoch, ends that.
  /// Gives nothing once the iteration has ended, and throws if another has begun.
  std::optional<Cursor> next(int64_t iteration, OuterLock outer = nullptr);
  /// Whether a restore has left nothing of the epoch.
  bool is_at_end() const;
  /// A batch of `samples` was handed over, for which the loop had waited `seconds`. Its global
  /// batch ends at `position`. Returns its number there: the rank, or that of the micro-batch.
  /// Returns nothing for padding that the loop need not get.
  std::optional<int64_t> advance(int64_t position, int64_t samples, double seconds);
  void end_epoch(OuterLock outer = nullptr);

  /// Where the next batch starts, unless its epoch has none left.
  Cursor upcoming() const;
  Cursor cursor() const;
  /// Counts the times that the cursor was moved other than by `advance`.
  int64_t jumps() const;
  void set_epoch(int64_t epoch);
  void set_length(int64_t length);
  LoaderStats stats(bool reset);

  void attach(std::weak_ptr<const Listener> listener, bool in_lockstep, int64_t rank,
              int64_t size) override;
  void end_global_batch() override;

  Value state_dict() const override;
  void load_state_dict(const Value& state) override;
  std::vector<std::string> mismatches(const Value& saved) const override;
  std::vector<std::string> per_rank_keys() const override;
  std::optional<Value> script_state() const override { return std::nullopt; }
  void join(const Registration& registration) override;
  void note_step() override;
  void set_ending(bool ending) override;
  bool is_unsure() const override;
  void set_evaluating(bool evaluating) override;

 private:
  using Clock = std::chrono::steady_clock;
  enum class Phase {
    Ready,      ///< The next iteration goes on from the cursor.
    AtEnd,      ///< As `Ready`, and a restore has left nothing of the epoch.
    Running,    ///< An iteration has handed out batches, and has not reached its end.
    Exhausted,  ///< As `Ready`, and the epoch before the cursor's has only just ended.
  };

  void move_to(int64_t epoch, int64_t position);
  void jump_to(int64_t epoch, int64_t position);
  /// These two let go of the lock, since a manager may ask for the state.
  void exhaust(std::unique_lock<std::mutex>& lock, OuterLock outer);
  void tell_managers(std::unique_lock<std::mutex>& lock, OuterLock outer, EpochEvent event);
  void count_time();
  std::optional<int64_t> advance_micro_batch(int64_t position, std::unique_lock<std::mutex>& lock);

  const LoaderOptions options_;
  const bool sharded_;
  const uint64_t own_salt_;
  const Stream stream_;
  const data::Layout layout_;
  const EpochSize mixture_epoch_;

  mutable std::mutex mutex_;
  int64_t length_;
  Cursor cursor_;
  Phase phase_ = Phase::Ready;
  int64_t jumps_ = 0;
  int64_t last_epoch_length_ = 0;
  int64_t version_;
  ReadAhead read_ahead_;
  std::deque<Cursor> recent_;  ///< Where the last batches began.
  /// Where the global batch began, from its first micro-batch until it has been trained on.
  std::optional<Cursor> unfinished_;
  std::weak_ptr<const Listener> listener_;
  int64_t uncounted_ = 0;  ///< Samples that did not divide among the ranks, for `stats_`.
  int64_t last_samples_ = 0;
  int64_t steps_ = 0;  ///< Those that it has given a batch to.
  uint64_t autograd_nodes_ = 0;
  std::thread::id reader_;
  decltype(Registration::tensors_of_rows) tensors_of_rows_;
  std::vector<const void*> held_at_first_step_;
  bool is_ending_ = false;
  int64_t iteration_ = 0;
  std::optional<int64_t> empty_passes_at_start_;  ///< Set by an iteration, until a jump.
  bool iteration_ended_ = false;
  /// While evaluating: whether the epoch had just ended when the evaluation began.
  std::optional<bool> exhausted_before_;
  std::vector<decltype(Registration::epoch)> managers_;
  LoaderStats stats_;
  Clock::time_point counted_until_;
};

}  // namespace dlrt
