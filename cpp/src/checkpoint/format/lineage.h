#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/format/checkpoint_id.h"
#include "dlrt/retention.h"

// Where a checkpoint comes from, as its manifest records it. Pure.
namespace dlrt {

/// Consecutive saves of one job.
struct SaveRange {
  /// The job's random token, since two jobs that did not see each other can have one generation.
  /// It is empty for a job that recorded no lineage.
  std::string job;
  int64_t generation = 0;
  int64_t first = 0;  ///< Sequence numbers, inclusive.
  int64_t last = 0;

  /// With no `token`, as for a checkpoint whose manifest is unreadable, the name alone decides.
  bool covers(const CheckpointId& id, const std::string* token) const {
    return id.generation == generation && id.sequence >= first && id.sequence <= last &&
           (token == nullptr || *token == job);
  }
};

struct Lineage {
  std::vector<SaveRange> ancestors;  ///< Oldest first. A checkpoint is among its own.
  /// Branches that were knowingly left. An ancestor may be listed too, and is then not abandoned.
  std::vector<SaveRange> abandoned;
  /// Those of them that a user rolled back, as against the damaged or the unfinished.
  std::vector<SaveRange> rejected;
  /// The newest ancestor that recorded no lineage. Anything older may be an ancestor too.
  std::optional<CheckpointId> unrecorded;

  bool descends_from(const CheckpointId& id, const std::string* job) const;
  bool has_abandoned(const CheckpointId& id, const std::string* job) const;
  /// Whether `other` has grown from something that this one has rejected.
  bool rejects(const Lineage& other) const;

  void extend(const SaveRange& range);
  void abandon(const SaveRange& range);
  /// Abandons all that `other` has or has abandoned, but for this one's ancestors.
  void leave(const Lineage& other, bool is_rollback);
};

/// A `keep_every` or a `keep_best` that a job has run with. It holds for what was saved by then.
struct PinRule {
  std::optional<int64_t> every;
  std::optional<Best> best;
  CheckpointId until;
};

/// Adds a rule, or lets an equal one reach as far as it does.
void add_rule(std::vector<PinRule>& rules, const PinRule& rule);
void add_rules(std::vector<PinRule>& rules, const Retention& policy, const CheckpointId& until);

/// What the run's script has been seen to do.
struct Habits {
  bool changes_after_step = false;    ///< It changes state between `step` and the next update.
  bool evaluates_after_step = false;  ///< It enters an evaluation there.
};

/// In `Provenance::rollbacks`: `restore("best")`.
constexpr int64_t best_step = -1;

struct Provenance {
  std::string run;  ///< Empty, like all the rest, in a checkpoint that records none.
  std::string job;
  Lineage lineage;
  std::vector<PinRule> pins;
  std::vector<int64_t> rollbacks;  ///< The steps that jobs were started with.
  Habits habits;
  bool is_transient = false;  ///< A continuous save, which any newer resume point replaces.
};

}  // namespace dlrt
