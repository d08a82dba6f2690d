#include <algorithm>
#include <cmath>

#include "dlrt/schedule.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

Value listed_rates(const std::vector<double>& rates) {
  return Value::List(rates.begin(), rates.end());
}

std::vector<double> rates_in(const Value& list) {
  std::vector<double> rates;
  for (const Value& rate : list.as<Value::List>()) rates.push_back(number_in(rate));
  return rates;
}

std::vector<std::string> unless_for_groups(const Value& rates, size_t groups) {
  const size_t saved = rates.as<Value::List>().size();
  if (saved == groups) return {};
  return {fmt::format("It has {} learning rate(s) in the checkpoint and {} in the program.", saved,
                      groups)};
}

}  // namespace

LRScheduler::LRScheduler(LearningRates rates, Schedule schedule)
    : rates_(std::move(rates)),
      schedule_(std::move(schedule)),
      given_base_(rates_.get()),
      base_(given_base_) {
  require(schedule_ != nullptr, "LRScheduler needs a schedule, such as cosine_annealing_lr(1000)");
  rates_.set(current());
}

std::vector<double> LRScheduler::current() const {
  std::vector<double> rates = base_;
  for (double& rate : rates) rate = schedule_(rate, step_);
  return rates;
}

void LRScheduler::step() {
  ++step_;
  rates_.set(current());
}

Value LRScheduler::state_dict() const {
  return Value::Dict{{"last_epoch", step_},
                     {"base_lrs", listed_rates(base_)},
                     {"_step_count", step_ + 1},
                     {"_last_lr", listed_rates(current())},
                     {"lr_lambdas", Value::List(base_.size())}};  // Python's LambdaLR demands it.
}

std::vector<std::string> LRScheduler::mismatches(const Value& saved) const {
  saved.at("last_epoch").as<int64_t>();
  return unless_for_groups(saved.at("base_lrs"), base_.size());
}

void LRScheduler::load_state_dict(const Value& state) {
  if (const auto problems = mismatches(state); !problems.empty()) fail("{}", problems.front());
  step_ = state.at("last_epoch").as<int64_t>();
  base_ = rates_in(state.at("base_lrs"));
  rates_.set(current());
  // Python's schedulers reach the same rates by other arithmetic.
  const auto is_near = [](double a, double b) {
    return std::abs(a - b) <= 1e-6 * std::abs(a) + 1e-15;
  };
  const Value* last = state.find("_last_lr");
  has_new_schedule_ = last != nullptr && !std::ranges::equal(current(), rates_in(*last), is_near);
}

std::optional<Value> LRScheduler::settings() const {
  // A one-cycle schedule has rates of its own, so the optimizer's are no setting of it.
  if (const double first = schedule_(1, 0); first != 0 && first == schedule_(2, 0))
    return Value::Dict();
  return Value::Dict{{"base_lrs", listed_rates(base_)}};
}

void LRScheduler::reschedule(bool has_new_settings) {
  if (has_new_settings) base_ = given_base_;
  if (has_new_settings || has_new_schedule_) rates_.set(current());
}

Warmup::Warmup(LearningRates rates, int64_t steps)
    : rates_(std::move(rates)), given_rates_(rates_.get()), steps_(steps) {
  require(steps >= 0, "Warmup's steps must be 0 or more, not {}", steps);
  lower();
}

Warmup::Warmup(const std::shared_ptr<LRScheduler>& scheduler, int64_t steps)
    : Warmup(scheduler->rates(), steps) {
  scheduler_ = scheduler;
}

void Warmup::step() {
  lift();
  if (scheduler_) scheduler_->step();
  ++step_;
  lower();
}

void Warmup::lift() {
  if (full_.empty()) return;
  // A group that was added meanwhile still has its full rate.
  std::vector<double> now = rates_.get();
  now.resize(lowered_.size());
  if (now != lowered_) {
    fail(
        "the learning rate was changed in the middle of its warm-up. Pass the scheduler to Warmup, "
        "or step it inside `with warmup.lifted():` (in C++, between lift() and lower()). Also keep "
        "the Warmup in the checkpoint's state.");
  }
  rates_.set(std::exchange(full_, {}));
}

void Warmup::lower() {
  if (!is_warming() || !full_.empty()) return;
  std::vector<double> rates = full_ = rates_.get();
  for (double& rate : rates) rate *= static_cast<double>(step_ + 1) / steps_;
  rates_.set(rates);
  lowered_ = rates_.get();  // A rate that is a tensor has been rounded.
}

Value Warmup::state_dict() const {
  return Value::Dict{{"step", step_},
                     {"full_rates", listed_rates(full_.empty() ? rates_.get() : full_)},
                     {"scheduler", scheduler_ ? scheduler_->state_dict() : Value()}};
}

std::vector<std::string> Warmup::mismatches(const Value& saved) const {
  saved.at("step").as<int64_t>();
  if (scheduler_) return scheduler_->mismatches(saved.at("scheduler"));
  return unless_for_groups(saved.at("full_rates"), rates_.get().size());
}

void Warmup::load_state_dict(const Value& state) {
  if (const auto problems = mismatches(state); !problems.empty()) fail("{}", problems.front());
  if (scheduler_) scheduler_->load_state_dict(state.at("scheduler"));
  step_ = state.at("step").as<int64_t>();
  full_.clear();
  rates_.set(rates_in(state.at("full_rates")));
  lower();
}

std::optional<Value> Warmup::settings() const {
  Value::Dict own;
  own.emplace_back("dlrt.full_rates", listed_rates(given_rates_));
  own.emplace_back("dlrt.steps", steps_);
  if (scheduler_) own.emplace_back("scheduler", scheduler_->settings().value_or(Value()));
  return own;
}

void Warmup::reschedule(bool has_new_settings) {
  if (!has_new_settings && !(scheduler_ && scheduler_->has_new_schedule())) return;
  full_.clear();
  scheduler_ ? scheduler_->reschedule(true) : rates_.set(given_rates_);
  lower();
}

}  // namespace dlrt
