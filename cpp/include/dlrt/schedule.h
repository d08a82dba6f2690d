#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <vector>

#include "dlrt/stateful.h"

namespace dlrt {

/// An optimizer's learning rates, one for each parameter group.
struct LearningRates {
  using Get = std::function<std::vector<double>()>;
  using Set = std::function<void(const std::vector<double>&)>;

  /// `getter` returns the current rates, and `setter` replaces them.
  LearningRates(Get getter, Set setter) : get(std::move(getter)), set(std::move(setter)) {}

  /// Those of a `torch::optim::Optimizer`, which must outlive this.
  template <class Optimizer>
    requires requires(Optimizer& optimizer) { optimizer.param_groups(); }
  LearningRates(Optimizer& optimizer)
      : get([&optimizer] {
          std::vector<double> rates;
          for (const auto& group : optimizer.param_groups())
            rates.push_back(group.options().get_lr());
          return rates;
        }),
        set([&optimizer](const std::vector<double>& rates) {
          for (size_t i = 0; i < rates.size(); ++i)
            optimizer.param_groups().at(i).options().set_lr(rates[i]);
        }) {}

  Get get;  ///< Returns the rate of each group.
  Set set;  ///< Sets the rate of each group.
};

/// A group's rate after `step` steps, given the rate that it began with. Any lambda will do.
using Schedule = std::function<double(double base, int64_t step)>;

// Each gives the same rates as the Python scheduler of the same name, and takes its arguments.

/// Multiplies the rate by `gamma` every `step_size` steps.
Schedule step_lr(int64_t step_size, double gamma = 0.1);
/// Multiplies the rate by `gamma` at each of the steps in `milestones`.
Schedule multi_step_lr(std::vector<int64_t> milestones, double gamma = 0.1);
/// Multiplies the rate by `gamma` at every step.
Schedule exponential_lr(double gamma);
/// Multiplies the rate by a factor that goes linearly from `start_factor` to `end_factor` over
/// `total_iters` steps.
Schedule linear_lr(double start_factor = 1.0 / 3, double end_factor = 1, int64_t total_iters = 5);
/// Lowers the rate to `eta_min` over `t_max` steps, along half a cosine.
Schedule cosine_annealing_lr(int64_t t_max, double eta_min = 0);
/// Raises the rate from `max_lr / div_factor` to `max_lr` over the fraction `pct_start` of
/// `total_steps`, and then lowers it to `max_lr / div_factor / final_div_factor`, where it stays.
/// Momentum is not changed, as with `cycle_momentum=False`.
Schedule one_cycle_lr(double max_lr, int64_t total_steps, double pct_start = 0.3,
                      double div_factor = 25, double final_div_factor = 1e4);

/// Follows a schedule. It and Python's schedulers load each other's state.
/// For one thread at a time.
class LRScheduler final : public Stateful {
 public:
  /// Sets `rates`, usually given as an optimizer, according to `schedule`. Their current values are
  /// the base rates.
  LRScheduler(LearningRates rates, Schedule schedule);

  /// Advances the schedule by one step, and sets the new rates.
  void step();
  /// The rates that this scheduler sets.
  const LearningRates& rates() const { return rates_; }

  Value state_dict() const override;
  void load_state_dict(const Value& state) override;
  std::vector<std::string> mismatches(const Value& saved) const override;
  std::optional<Value> settings() const override;
  void reschedule(bool has_new_settings) override;
  /// Whether the state that was last loaded had other rates than this schedule gives there.
  bool has_new_schedule() const { return has_new_schedule_; }

 private:
  std::vector<double> current() const;

  LearningRates rates_;
  Schedule schedule_;
  const std::vector<double> given_base_;
  std::vector<double> base_;
  int64_t step_ = 0;
  bool has_new_schedule_ = false;
};

/// Multiplies the rates by 1/steps for the first update, by 2/steps for the second, and so on up to
/// one. A schedule under it goes on from its own first step, and never sees that factor.
/// For one thread at a time.
class Warmup final : public Stateful {
 public:
  /// Warms up `rates`, usually given as an optimizer, over `steps` updates.
  Warmup(LearningRates rates, int64_t steps);
  /// Warms up the rates of `scheduler` over `steps` updates, and also steps and saves it.
  Warmup(const std::shared_ptr<LRScheduler>& scheduler,
         int64_t steps);  ///< Steps and saves it too.

  /// Call it after each update.
  void step();

  /// Gives the optimizer its full rates until `lower`, for a scheduler that steps at other times.
  void lift();
  /// Applies the warm-up's factor again, after `lift`.
  void lower();

  Value state_dict() const override;
  void load_state_dict(const Value& state) override;
  std::vector<std::string> mismatches(const Value& saved) const override;
  std::optional<Value> settings() const override;
  void reschedule(bool has_new_settings) override;

 private:
  bool is_warming() const { return step_ + 1 < steps_; }

  LearningRates rates_;
  std::shared_ptr<LRScheduler> scheduler_;
  const std::vector<double> given_rates_;
  int64_t steps_;
  int64_t step_ = 0;
  std::vector<double> full_;     ///< Empty unless the optimizer's rates are lowered,
  std::vector<double> lowered_;  ///< to these.
};

/// Whether a rate scales with the ratio of the batch sizes, as is usual for SGD, or with its square
/// root, as is usual for Adam.
enum class ScalingRule { Linear, SquareRoot };

/// The learning rate for `batch_size` under `rule`, given that `lr` works for `base_batch_size`.
/// Both sizes count all the samples of one update, over all ranks and micro-batches.
double scale_lr(double lr, int64_t base_batch_size, int64_t batch_size,
                ScalingRule rule = ScalingRule::Linear);

}  // namespace dlrt
