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

/// Loads the checkpoint at `path`. On `Damage`, `stored` holds its manifest if that was readable.
int64_t load_stored(RunDirectory& run, const Path& path, std::unique_ptr<Stored>& stored,
                    const RestoreTarget& target, const RestoreOptions& options) {
  Ranks& ranks = target.ranks;
  std::unique_ptr<Loading> loading;
  ranks.each("the restore of " + path.filename().string(), [&] {
    const RunDirectory parent(run.shared_disk(), path.parent_path());
    ranks.await(parent.path(), [&] { return parent.shows(path.filename()); });
    stored = std::make_unique<Stored>(run.disk(), path);
    loading = std::make_unique<Loading>(*stored, ranks, selected(target.state, options),
                                        options.only ? nullptr : &target.random, options.strict,
                                        target.staging);
  });
  loading->apply();
  const Manifest& manifest = stored->manifest;
  if (!ranks.leads()) return manifest.step;
  if (!manifest.nonfinite.empty()) {
    warn("{} holds NaN or infinity in {}. To go back, pass restore() an earlier step.",
         path.string(), manifest.nonfinite.front());
  }
  if (const auto changes = changes_since(manifest.environment, ranks.size());
      !options.only && !changes.empty()) {
    warn("{} was saved on a different set-up, so the run may not repeat to the bit:{}",
         path.string(), indented(changes));
  }
  return manifest.step;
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
  std::deque<CheckpointId> queue;  // Only rank 0 has one, and knows of the damage.
  std::vector<std::string> damage;
  bool is_listed = false;
  const auto pick = [&]() -> std::string {
    if (!std::exchange(is_listed, true)) queue = candidates(run, target, options);
    if (!queue.empty()) return queue.front().name();
    if (damage.empty()) return "";
    fail<CheckpointError>(
        "cannot restore from {}: every checkpoint that would do is damaged:{}\n  Nothing was "
        "changed. Bring back a good copy, or move the directory away to start afresh.",
        run.path().string(), indented(damage));
  };

  while (const auto id = CheckpointId::parse(target.ranks.decide("restore()", pick))) {
    std::unique_ptr<Stored> stored;
    try {
      const int64_t step = load_stored(run, run.path() / id->name(), stored, target, options);
      for (const std::string& what : damage) {
        warn("skipped a damaged checkpoint: {}. Restored {} instead.", what, id->name());
      }
      return {step, id};
    } catch (const Damage& error) {
      if (!target.ranks.leads()) continue;
      queue.pop_front();
      is_listed = run.shows(id->name());
      if (!is_listed) continue;  // A live job pruned it as it was being read.
      damage.emplace_back(error.what());
      run.mark_damaged(*id);
      // After a rollback the next newest may lie on an abandoned branch; the parent never does.
      if (const auto parent = stored ? stored->manifest.parent : std::nullopt;
          parent && !options.best) {
        std::ranges::stable_partition(
            queue, [&](const CheckpointId& other) { return !other.newer_than(*parent); });
      }
    }
  }
  return {};
}

/// Rank 0's answer, since another may see the disk as it was a while ago.
bool on_rank_zero(Ranks& ranks, const std::function<bool()>& question) {
  return ranks.decide("restore(source=)", [&] { return question() ? "yes" : "no"; }) == "yes";
}

/// `source` is a run's directory, or one checkpoint's.
int64_t warm_start(RunDirectory& run, const Path& source, const RestoreTarget& target,
                   const RestoreOptions& options) {
  RunDirectory other(run.shared_disk(), source);
  if (on_rank_zero(target.ranks, [&] { return run.disk().exists(other.path() / manifest_name); })) {
    std::unique_ptr<Stored> stored;
    return load_stored(other, other.path(), stored, target, options);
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
  if (on_rank_zero(target.ranks, [&] { return !run.list().empty(); })) {
    return restore_first_good(run, target, {});
  }
  const int64_t step = warm_start(run, *options.source, target, options);
  return {.step = options.only ? 0 : step};
}

Value read_checkpoint(const std::filesystem::path& directory) {
  RunDirectory run(local_file_system(), directory);
  const std::vector<CheckpointId> ids = run.list();
  if (ids.empty()) fail<CheckpointError>("{} holds no checkpoint", run.path().string());
  Stored checkpoint(run.disk(), run.path() / ids.front().name());
  Staging staging(default_staging_bytes());
  return load_tree(checkpoint, staging);
}

}  // namespace dlrt
