#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>
#include <unordered_set>

#include "amp/bucket_exchange.h"

namespace dlrt {

/// Adds the gradients of a global batch along the `SumTree`, on any number of ranks. They are
/// exchanged in buckets during the rank's last backward pass.
class GradientSum {
 public:
  /// `totals` is like a further float vector that each micro-batch has, and that is summed too.
  GradientSum(std::vector<at::Tensor> parameters, const at::Tensor& totals,
              const Parallelism& parallelism);
  GradientSum(const GradientSum&) = delete;

  /// Whether it was made for these.
  bool suits(const std::vector<at::Tensor>& parameters, const at::Tensor& totals) const;

  /// Takes the gradients that `backward` leaves in the parameters, which must have none before.
  /// After the rank's last micro-batch, it leaves the sums there, and returns that of `totals`.
  at::Tensor add(const MicroBatch& micro, const at::Tensor& totals,
                 c10::function_ref<void()> backward);

 private:
  struct Bucket {
    size_t first = 0;  ///< Of `slots_` and `trees_`.
    size_t end = 0;
    BucketExchange exchange;
    size_t unready = 0;  ///< In the last backward pass.
  };
  struct Slot {
    at::Tensor parameter;  ///< Undefined for the totals, which come last.
    size_t bucket = 0;
    int64_t arrivals = 0;   ///< Of gradients, in this backward pass,
    int64_t expected = 1;   ///< and the most that one has had.
    bool is_taken = false;  ///< In this backward pass.
    bool is_used = false;   ///< By this rank, in this global batch.
  };

  void make_buckets(const at::Tensor& totals);
  void note_arrival(size_t slot);
  /// These move gradients into their trees, once for each backward pass.
  void take_gradient(size_t index);
  void take_gradients(size_t first, size_t end);
  void scatter_next();
  at::Tensor finish_across_ranks();

  const Parallelism& parallelism_;
  const std::vector<at::Tensor> parameters_;
  const int64_t totals_size_;
  std::vector<Slot> slots_;  ///< In the order in which gradients tend to arrive.
  std::vector<SumTree> trees_;
  std::vector<Bucket> buckets_;
  at::Tensor all_used_;  ///< Ones, which a rank that has used every parameter sends.

  std::mutex mutex_;  ///< Among autograd's threads.
  MicroBatch micro_;
  at::Tensor totals_;
  bool is_overlapping_ = false;
  bool is_interrupted_ = false;  ///< By an error, with some gradients taken.
  bool knows_arrivals_ = false;
  size_t scattered_ = 0;
  std::unordered_set<const void*> storages_;  ///< Of this backward pass's gradients.
  std::vector<std::shared_ptr<void>> hooks_;
};

}  // namespace dlrt
