#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "amp/parallel.h"

namespace dlrt {

void require_scalar_loss(const at::Tensor& loss);
/// As a float with no dimensions. One on the CPU is refused if it is negative.
at::Tensor checked_weight(const at::Tensor& weight, const at::Tensor& loss);

/// The gradients of the micro-batches since the last update.
///
/// Between micro-batches they are held here and not in the parameters, so that whatever another
/// loss leaves there can be thrown away, as a GAN's discriminator needs.
class Window {
 public:
  Window(int64_t length, const Parallelism& parallelism);

  int64_t count() const { return count_; }
  bool full() const { return count_ >= length_; }

  void add(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
           const std::optional<at::Tensor>& weight, GradScaler& scaler);

  /// Replaces the gradients that the last micro-batch has begun with copies of them.
  void copy_gradients();

  /// Leaves the (still scaled) gradient of the weighted mean loss in the parameters, and empties.
  LocalGradients end(const std::vector<at::Tensor>& parameters);

  /// `parameters` name the gradients, and `scale` is the loss scale that they carry.
  Value state_dict(const NamedTensors& parameters, double scale) const;
  void load_state_dict(const Value& state, const NamedTensors& parameters, double scale);
  /// As `Stateful::reshard`, for windows. Nothing if `saved` needs no change, or cannot be merged.
  std::optional<Value> reshard(const Value& saved, const SavedRanks& windows,
                               const NamedTensors& parameters) const;
  static std::vector<std::string> mismatches(const Value& saved, const NamedTensors& parameters);

 private:
  void hand_back(const std::vector<at::Tensor>& parameters);
  void hold(const std::vector<at::Tensor>& parameters, bool may_be_saved);
  void prepare_next();
  /// Whether `saved` is from ranks that were laid out as these are.
  bool fits(const Value& saved, const NamedTensors& parameters) const;
  std::optional<Parallelism::Box> box_of(const at::Tensor& parameter) const;

  struct Held {
    at::Tensor gradient;
    at::Tensor local;  ///< What is saved of it.
  };

  int64_t length_;
  const Parallelism& parallelism_;
  bool averaged_ = true;  ///< Whether the gradients are already the ranks' mean.
  /// After resharding, ranks may hold gradients that DDP never saw, and so would not average.
  bool resharded_ = false;
  int64_t count_ = 0;
  at::Tensor total_weight_;  ///< Undefined while every weight has been the default, 1.
  std::unordered_map<const c10::TensorImpl*, Held> held_;
  std::unordered_set<const c10::TensorImpl*> copied_;  ///< Parameters, in this window.
};

}  // namespace dlrt
