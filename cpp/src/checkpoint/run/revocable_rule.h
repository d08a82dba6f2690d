#pragma once

#include <memory>
#include <mutex>

#include "dlrt/retention.h"

namespace dlrt {

/// A user's `KeepRule`, called by one thread at a time, and never after the manager has closed. An
/// uploader may outlive that, and must not enter Python while it shuts down.
class RevocableRule {
 public:
  explicit RevocableRule(KeepRule rule) { shared_->rule = std::move(rule); }

  /// Null if the rule is. Once revoked, it keeps every step.
  KeepRule handle() const {
    if (!shared_->rule) return nullptr;
    return [shared = shared_](const std::map<int64_t, Metrics>& steps) {
      const std::scoped_lock lock(shared->mutex);
      if (shared->rule) return shared->rule(steps);
      std::vector<int64_t> all;
      all.reserve(steps.size());
      for (const auto& [step, metrics] : steps) all.push_back(step);
      return all;
    };
  }

  /// Waits for a call that is under way.
  void revoke() {
    const std::scoped_lock lock(shared_->mutex);
    shared_->rule = nullptr;
  }

 private:
  struct Shared {
    std::mutex mutex;
    KeepRule rule;
  };
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace dlrt
