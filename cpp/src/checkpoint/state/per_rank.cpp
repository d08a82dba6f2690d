#include "dlrt/stateful.h"
#include "support/report.h"

namespace dlrt {
namespace {

class PerRankState final : public Stateful {
 public:
  explicit PerRankState(std::shared_ptr<Stateful> inner) : inner_(std::move(inner)) {}

  bool is_per_rank() const override { return true; }

  Value state_dict() const override { return inner_->state_dict(); }
  void load_state_dict(const Value& state) override { inner_->load_state_dict(state); }
  Role role() const override { return inner_->role(); }
  std::vector<std::string> mismatches(const Value& saved) const override {
    return inner_->mismatches(saved);
  }
  bool fenced() const override { return inner_->fenced(); }
  std::vector<at::Tensor> parameters() const override { return inner_->parameters(); }
  NamedTensors weights() const override { return inner_->weights(); }
  NamedTensors buffers() const override { return inner_->buffers(); }
  std::optional<Value> script_state() const override { return inner_->script_state(); }
  void load_script_state(const Value& state) override { inner_->load_script_state(state); }
  std::optional<Value> settings() const override { return inner_->settings(); }
  void reschedule(bool has_new_settings) override { inner_->reschedule(has_new_settings); }
  std::vector<std::string> self_loading_prefixes() const override {
    return inner_->self_loading_prefixes();
  }
  Value outline() const override { return inner_->outline(); }
  Value outline_for(const Value& saved, const Value& saved_settings) override {
    return inner_->outline_for(saved, saved_settings);
  }
  void note_start() override { inner_->note_start(); }
  void check_restorable() const override { inner_->check_restorable(); }
  bool is_unsure() const override { return inner_->is_unsure(); }
  void join(const Registration& registration) override { inner_->join(registration); }
  void note_step() override { inner_->note_step(); }
  void set_ending(bool ending) override { inner_->set_ending(ending); }
  void set_evaluating(bool evaluating) override { inner_->set_evaluating(evaluating); }

 private:
  std::shared_ptr<Stateful> inner_;
};

}  // namespace

std::shared_ptr<Stateful> per_rank(std::shared_ptr<Stateful> object) {
  require(object != nullptr, "per_rank needs an object, but was given a null pointer");
  return std::make_shared<PerRankState>(std::move(object));
}

}  // namespace dlrt
