#pragma once

#include <ATen/core/Generator.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "dlrt/micro_batch.h"
#include "dlrt/source.h"
#include "dlrt/stateful.h"
#include "dlrt/world.h"

namespace dlrt {

struct LoaderOptions {
  int64_t batch_size = 1;  ///< For each rank.
  bool shuffle = false;
  uint64_t seed = 0;  ///< The same on all ranks. `take_seed` gives one that follows torch's.
  bool drop_last = false;
  /// Whether to fill an epoch's last global batch from the epoch's start, so that all ranks get
  /// equally many samples. If false, each sample is given exactly once.
  bool pad = true;
  int64_t rank = current_world().rank;
  int64_t world_size = current_world().size;
  int64_t num_workers = 0;      ///< Threads that read ahead. With none, `next` does the reading.
  int64_t prefetch_factor = 2;  ///< Batches ahead, for each worker.
  /// An accelerator gets each batch from pinned memory, on a side stream, a step ahead.
  c10::Device device = c10::kCPU;
  bool pin_memory = false;  ///< Pins batches that stay on the CPU, if there is an accelerator.
  /// In place of `batch_size`: the samples of all ranks together, which then stay the same batches
  /// on any number of ranks. The ranks' shares differ by at most one.
  std::optional<int64_t> global_batch_size;
  /// With a `world_size` of 1, each rank of a job has data of its own, and this gives it draws of
  /// its own too.
  int64_t job_rank = current_world().rank;
  /// Cuts each global batch into micro-batches of this size, and gives this rank its share of them
  /// one by one. They are the same on any number of ranks. See `MixedPrecisionOptions::loader`.
  std::optional<int64_t> micro_batch_size;
};

/// A seed that follows from the state of torch's CPU generator, or of the given one, and that
/// differs at each call. The generator's own draws stay as they were.
uint64_t take_seed(const std::optional<at::Generator>& generator = std::nullopt);

/// Totals over a loader's iterations, each from its start to its last batch or its end.
struct LoaderStats {
  int64_t samples = 0;  ///< Handed to this rank.
  double seconds = 0;
  double wait_seconds = 0;  ///< Of those, the time that the loop spent waiting for data.

  double samples_per_second() const {
    return seconds > 0 ? static_cast<double>(samples) / seconds : 0;
  }
  double wait_share() const { return seconds > 0 ? std::min(wait_seconds / seconds, 1.0) : 0; }
};

/// One tensor for each of the source's fields. It stays valid for as long as it is held.
using Batch = std::vector<at::Tensor>;

/// Batches in an order that depends only on the seed and the epoch, from any position at once.
/// Calls from several threads are safe, and run one at a time.
class DataLoader final : public Stateful, public MicroBatchLoader {
 public:
  DataLoader(std::shared_ptr<const data::Source> source, const LoaderOptions& options = {});
  ~DataLoader() override;

  /// Begins an iteration, and returns the token that `next` takes. After an unfinished iteration
  /// it begins the next epoch; after a restore it goes on from the saved position.
  int64_t start();
  /// The iteration's next batch; or nothing at the end of the epoch, which then advances.
  std::optional<Batch> next(int64_t iteration);
  /// The batch that comes next, without using it up.
  Batch peek();
  /// A seed for the batch that `next` or `peek` gave last, as for `data::BatchMix`. It depends only
  /// on the loader's seed, the epoch, the position, and the rank or the micro-batch.
  uint64_t batch_key() const;

  int64_t size() const;             ///< This rank's batches in a whole epoch.
  int64_t steps_per_epoch() const;  ///< Its global batches, on any number of ranks.
  int64_t epoch() const;
  int64_t position() const;  ///< Samples of this epoch that all ranks together have been handed.
  /// Goes to the start of an epoch, unless a restore has just put the loader inside that one.
  void set_epoch(int64_t epoch);
  /// Since construction, or since the last call with `reset`.
  LoaderStats stats(bool reset = false);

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

  /// For `for (const Batch& batch : loader)`.
  class Iterator {
   public:
    explicit Iterator(DataLoader& loader) : loader_(&loader), iteration_(loader.start()) {
      ++*this;
    }
    const Batch& operator*() const { return batch_; }
    Iterator& operator++() {
      std::optional<Batch> next = loader_->next(iteration_);
      ended_ = !next;
      batch_ = std::move(next).value_or(Batch());
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return ended_; }

   private:
    DataLoader* loader_;
    int64_t iteration_;
    Batch batch_;
    bool ended_ = false;
  };
  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dlrt
