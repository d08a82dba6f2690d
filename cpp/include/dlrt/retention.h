#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace dlrt {

using Metrics = std::map<std::string, double>;

/// Keeps the `k` steps with the best recorded `metric`. Of two equals, the earlier step is better.
struct Best {
  enum class Mode { Min, Max };

  std::string metric;
  Mode mode = Mode::Min;
  int64_t k = 1;
};

/// Which committed checkpoints survive a prune. The newest always does, and so does the newest
/// whose weights are finite.
struct Retention {
  std::optional<int64_t> keep_last = 3;  ///< Empty keeps every checkpoint.
  std::optional<int64_t> keep_every;     ///< Also keep each multiple of this step.
  std::optional<Best> keep_best;
};

}  // namespace dlrt
