#pragma once

#include "checkpoint/load/compatibility.h"
#include "checkpoint/load/load_planner.h"
#include "checkpoint/save/rank_group.h"
#include "checkpoint/state/script_start.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// How saved names are matched with the state's.
struct Matching {
  bool strict = true;
  /// It is a restore's `source`, which must give the models something even if it is not strict.
  bool is_source = false;
  RenameKey rename;
};

/// Loads one rank's objects, in two steps, so that the ranks can agree in between.
class StateLoader {
 public:
  /// Reads and verifies what `objects` need. Changes none of them. `random` is null unless the
  /// whole state is restored. Throws `CorruptionError`, or a `CheckpointError` for a mismatch.
  StateLoader(CheckpointReader& checkpoint, const RankGroup& ranks, const State& objects,
              Stateful* random, ScriptStart& start, const Matching& matching, Staging& staging);

  void apply();

 private:
  struct Load {
    std::string name;
    Stateful* object;
    Value live;
    Compatibility compatibility;
    std::optional<Value> record;        ///< The saving job's `ScriptStart` record of it.
    std::optional<Value> script_state;  ///< A model's, from that record.
    bool is_resharded = false;
  };

  Load plan(const std::string& name, Stateful& object, const CheckpointReader::View& saved);
  void refuse_or_warn(const std::string& name, const std::vector<std::string>& problems,
                      bool loads_the_rest);
  void require_some_weights(const State& objects) const;
  void bind(Load& load, bool is_new_rank);
  void ask_modules(Load& load);

  const std::string path_;
  const bool strict_;
  const bool is_source_;
  LoadPlanner load_planner_;
  Stateful* random_;
  ScriptStart& start_;
  std::vector<Load> loads_;
  std::optional<Value> random_state_;
  std::vector<std::string> warnings_;
};

/// The checkpoint's whole state, in new tensors on the CPU, as `read_checkpoint` gives it.
/// With `only`, just those of its objects or of their parts.
Value load_tree(CheckpointReader& checkpoint, Staging& staging,
                const std::optional<std::vector<std::string>>& only = std::nullopt);

/// Reads every byte that any restore could need, and keeps none. Throws `CorruptionError`.
void verify_all(CheckpointReader& checkpoint, Staging& staging);

}  // namespace dlrt
