#include "checkpoint/restore.h"

#include <algorithm>
#include <deque>

#include "checkpoint/environment.h"
#include "checkpoint/load.h"
#include "support/report.h"

namespace dlrt {
namespace {

State selected(const State& state, const RestoreOptions& options) {
  if (!options.only) return state;
  const std::vector<std::string>& only = *options.only;
  for (const std::string& name : only) {
    require(std::ranges::count(state, name, &State::value_type::first) > 0,
            "only= names \"{}\", which is not in the manager's state", name);
  }
  State chosen = state;
  std::erase_if(chosen, [&](const auto& entry) { return !std::ranges::count(only, entry.first); });
  return chosen;
}

void load_stored(const Stored& checkpoint, const RestoreTarget& target,
                 const RestoreOptions& options) {
  load_objects(checkpoint, selected(target.state, options), options.only ? nullptr : &target.random,
               options.strict, target.staging);
  const Manifest& manifest = checkpoint.manifest;
  if (!manifest.nonfinite.empty()) {
    warn("{} holds NaN or infinity in {}. To go back, pass restore() an earlier step.",
         checkpoint.path.string(), manifest.nonfinite.front());
  }
  if (const auto changes = changes_since(manifest.environment); !options.only && !changes.empty()) {
    warn("{} was saved on a different set-up, so the run may not repeat to the bit:{}",
         checkpoint.path.string(), indented(changes));
  }
}

std::deque<CheckpointId> candidates(RunDirectory& run, const RestoreTarget& target,
                                    const RestoreOptions& options) {
  std::deque<CheckpointId> found;
  if (options.best) {
    if (!target.best) throw std::invalid_argument("restore(\"best\") needs keep_best to be set");
    for (const Entry& entry : ranked(run.entries(), *target.best)) found.push_back(entry.id);
    if (found.empty()) {
      fail<CheckpointError>("no checkpoint in {} has \"{}\" recorded. Pass it to record().",
                            run.path().string(), target.best->metric);
    }
    return found;
  }
  for (const CheckpointId& id : run.list()) {
    if (!options.step || id.step == *options.step) found.push_back(id);
  }
  if (options.step && found.empty()) {
    fail<CheckpointError>("{} has no checkpoint of step {}. It has steps [{}].",
                          run.path().string(), *options.step, fmt::join(run.steps(), ", "));
  }
  return found;
}

Restored restore_first_good(RunDirectory& run, const RestoreTarget& target,
                            const RestoreOptions& options) {
  std::deque<CheckpointId> queue = candidates(run, target, options);
  std::vector<std::string> damage;
  while (!queue.empty()) {
    const CheckpointId id = queue.front();
    queue.pop_front();
    Stored checkpoint{run.disk(), run.path() / id.name()};
    try {
      checkpoint.manifest = load_manifest(run.disk(), checkpoint.path);
      load_stored(checkpoint, target, options);
      for (const std::string& what : damage) {
        warn("skipped a damaged checkpoint: {}. Restored {} instead.", what, id.name());
      }
      return {checkpoint.manifest.step, id};
    } catch (const Damage& error) {
      if (const auto now = run.list(); std::ranges::count(now, id) == 0) {
        queue = candidates(run, target, options);  // A live job pruned it as it was being read.
        continue;
      }
      damage.emplace_back(error.what());
      run.mark_damaged(id);
      // After a rollback the next newest may lie on an abandoned branch; the parent never does.
      if (const auto& parent = checkpoint.manifest.parent; parent && !options.best) {
        std::ranges::stable_partition(
            queue, [&](const CheckpointId& other) { return !other.newer_than(*parent); });
      }
    }
  }
  if (damage.empty()) return {};
  fail<CheckpointError>(
      "cannot restore from {}: every checkpoint that would do is damaged:{}\n  Nothing was "
      "changed. Bring back a good copy, or move the directory away to start afresh.",
      run.path().string(), indented(damage));
}

/// `source` is a run's directory, or one checkpoint's.
int64_t warm_start(RunDirectory& run, const Path& source, const RestoreTarget& target,
                   const RestoreOptions& options) {
  RunDirectory other(run.shared_disk(), source);
  if (run.disk().exists(other.path() / manifest_name)) {
    const Stored checkpoint{run.disk(), other.path(), load_manifest(run.disk(), other.path())};
    load_stored(checkpoint, target, options);
    return checkpoint.manifest.step;
  }
  const Restored restored = restore_first_good(other, target, options);
  if (!restored.id) {
    fail<CheckpointError>("cannot start from {}: it holds no checkpoint. Check the path.",
                          other.path().string());
  }
  return restored.step;
}

}  // namespace

Restored restore_run(RunDirectory& run, const RestoreTarget& target,
                     const RestoreOptions& options) {
  require(!(options.best && options.step), "a restore takes a step or the best, not both");
  selected(target.state, options);  // A misspelt name is refused even with nothing to load.
  if (!options.source) return restore_first_good(run, target, options);
  if (!run.list().empty()) return restore_first_good(run, target, {});
  const int64_t step = warm_start(run, *options.source, target, options);
  return {.step = options.only ? 0 : step};
}

Value read_checkpoint(const std::filesystem::path& directory) {
  RunDirectory run(local_file_system(), directory);
  const std::vector<CheckpointId> ids = run.list();
  if (ids.empty()) fail<CheckpointError>("{} holds no checkpoint", run.path().string());
  const Path path = run.path() / ids.front().name();
  const Stored checkpoint{run.disk(), path, load_manifest(run.disk(), path)};
  Staging staging(default_staging_bytes());
  return Value::Dict{{"step", checkpoint.manifest.step}, {"state", load_tree(checkpoint, staging)}};
}

}  // namespace dlrt
