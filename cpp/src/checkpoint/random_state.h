#pragma once

#include <memory>

#include "dlrt/stateful.h"

namespace dlrt {

/// The generators that a program draws from without naming them: torch's, and any `others`.
class RandomState final : public Stateful {
 public:
  explicit RandomState(std::shared_ptr<Stateful> others) : others_(std::move(others)) {}

  Value state_dict() const override;
  void load_state_dict(const Value& state) override;

 private:
  std::shared_ptr<Stateful> others_;
};

}  // namespace dlrt
