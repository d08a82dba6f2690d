#pragma once

#include <optional>
#include <vector>

#include "checkpoint/restore/checkpoint_finder.h"
#include "checkpoint/save/staging.h"
#include "checkpoint/state/script_start.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// What a restore is for.
struct RestoreTarget {
  const State& state;
  Stateful& random;
  ScriptStart& start;
  const Retention& retention;
  Staging& staging;
  RankGroup& ranks;
  Store* mirror;  ///< Or null.
  StorageTopology topology;
  bool is_first = true;  ///< Whether it is the one that the job starts with.
};

struct Restored {
  CheckpointFinder::Found
      found;  ///< Its id is empty unless it was one of this run's own checkpoints.
  int64_t step = 0;
  bool is_whole = false;        ///< All of the state comes from that checkpoint.
  std::optional<Manifest> own;  ///< What this rank wrote of it, if all of that was verified.
  std::vector<std::string> nonfinite;
};

/// Picks the checkpoint that `options` ask for and loads it, falling back past damaged ones.
/// Rank 0 picks, and no rank changes anything until all have verified what they need.
Restored restore_run(RunDirectory& run, const RestoreTarget& target, const RestoreOptions& options);

/// The same from `options.source`.
void restore_source(RunDirectory& run, const RestoreTarget& target, const RestoreOptions& options,
                    Restored& restored);

}  // namespace dlrt
