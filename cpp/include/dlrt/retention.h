#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dlrt {

/// The values recorded for a step, such as a validation loss, by name.
using Metrics = std::map<std::string, double>;

/// Keeps the `k` steps with the best recorded `metric`. Of two equals, the earlier step is better.
struct Best {
  /// Whether a lower or a higher value is better.
  enum class Mode { Min, Max };

  std::string metric;        ///< The name under which the metric is recorded.
  std::optional<Mode> mode;  ///< By default, what `mode_for` makes of the metric's name.
  int64_t k = 1;             ///< How many checkpoints to keep.

  bool operator==(const Best&) const = default;
};

/// `Min` for a name such as "val_loss", and `Max` for one such as "accuracy". Throws
/// `std::invalid_argument` for a name that does not tell.
Best::Mode mode_for(const std::string& metric);

/// Is given each saved step with its recorded metrics, and returns the steps to keep. It is called
/// on rank 0, from background threads, and may be called again with the same steps. If it throws,
/// there is a warning, and nothing is pruned.
using KeepRule = std::function<std::vector<int64_t>(const std::map<int64_t, Metrics>& steps)>;

/// Which committed checkpoints survive a prune. The newest always does, and so does the newest
/// that a run can resume from. What `keep_every` and `keep_best` keep stays pinned in later jobs.
struct Retention {
  /// How many of the newest checkpoints to keep. If empty, every checkpoint is kept.
  std::optional<int64_t> keep_last = 3;
  /// If set, every step that is a multiple of this is saved and kept.
  std::optional<int64_t> keep_every;
  /// If set, the checkpoints with the best metric are kept too.
  std::optional<Best> keep_best;
  KeepRule keep_rule;  ///< Keeps more, by a rule of your own.
};

}  // namespace dlrt
