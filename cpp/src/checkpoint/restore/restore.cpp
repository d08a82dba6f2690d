#include "checkpoint/restore/restore.h"

#include <algorithm>

#include "checkpoint/format/environment.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/load/import.h"
#include "checkpoint/load/state_loader.h"
#include "checkpoint/restore/foreign_source.h"
#include "checkpoint/restore/location.h"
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

/// One restore of the target's objects, from whichever checkpoint proves good.
class Restoring {
 public:
  Restoring(const RestoreTarget& target, RestoreOptions options)
      : target_(target), options_(std::move(options)) {}

  Choice choice() const {
    const std::optional<Best>& best = target_.retention.keep_best;
    require(!options_.best || best.has_value(), "restore(\"best\") needs keep_best to be set");
    return {.step = options_.step,
            .best = options_.best ? best : std::nullopt,
            .resumes = !options_.source,
            .rolls_back_once = target_.is_first && !options_.only && !options_.again,
            .most_unrecorded = target_.retention.keep_last.value_or(1)};
  }

  CheckpointFinder::Load load() {
    return [this](CheckpointReader& stored) {
      state_loader_.reset();  // It may hold all the staging memory.
      state_loader_ = std::make_unique<StateLoader>(
          stored, target_.ranks, selected(target_.state, options_),
          options_.only || stored.read_imported ? nullptr : &target_.random, target_.start,
          Matching{options_.strict, options_.source.has_value(), options_.rename}, target_.staging);
      const bool read_all = options_.strict && !options_.only &&
                            stored.ranks() == target_.ranks.size() && stored.avoided.empty();
      own_ = read_all ? std::optional(stored.written_by(target_.ranks.rank())) : std::nullopt;
    };
  }

  void apply(const CheckpointReader& stored, Restored& restored) {
    state_loader_->apply();
    state_loader_.reset();
    if (target_.ranks.leads()) report(stored);
    restored.step = options_.source && options_.only ? 0 : stored.manifest.step;
    if (options_.source) return;
    restored.own = std::move(own_);
    restored.is_whole = !options_.only;
    if (restored.is_whole) restored.nonfinite = stored.manifest.nonfinite;
  }

 private:
  void report(const CheckpointReader& stored) const {
    const Manifest& manifest = stored.manifest;
    const std::string where = options_.source.value_or(stored.path);
    if (options_.only && stored.read_imported) {
      log_info("loaded {} from {}", fmt::join(*options_.only, ", "), where);
    } else if (options_.only) {
      log_info("loaded {} of step {} from {}", fmt::join(*options_.only, ", "), manifest.step,
               where);
    } else {
      const bool resumes = !options_.source && !options_.best;
      log_info("{} step {} from {}", resumes ? "resumed at" : "loaded", manifest.step, where);
    }
    if (stored.read_imported) return;
    const auto description = describe(manifest);
    for (const std::string& name : description->names) {
      if (options_.source || std::ranges::count(target_.state, name, &State::value_type::first) > 0)
        continue;
      log_info("the state no longer has \"{}\", so the last checkpoint that has it will be kept",
               name);
    }
    if (!manifest.nonfinite.empty()) {
      warn("{} holds NaN or infinity in {}. To go back, pass restore() an earlier step.",
           stored.path.string(), manifest.nonfinite.front());
    }
    Environment recorded = manifest.environment;
    if (std::ranges::any_of(target_.state,
                            [](const auto& each) { return each.second->is_elastic(); }))
      recorded.erase("ranks");
    if (const auto changes = changes_since(recorded, target_.ranks.size());
        !options_.only && !changes.empty()) {
      warn("{} was saved on a different set-up, so the run may not be reproduced bit for bit:{}",
           stored.path.string(), indented(changes));
    }
  }

  const RestoreTarget& target_;
  const RestoreOptions options_;
  std::unique_ptr<StateLoader> state_loader_;
  std::optional<Manifest> own_;
};

void restore_foreign(const ForeignSource& source, FileSystem& disk, const RestoreTarget& target,
                     RestoreOptions options, Restored& restored) {
  ImportedCheckpoint imported;
  std::optional<Restoring> restoring;
  target.ranks.each_however_long("restore(source=)", [&] {
    const RenameKey rename = std::exchange(options.rename, nullptr);
    imported = import_checkpoint(disk, options.source.value_or(Path()), source.open(options),
                                 selected(target.state, options), target.state, rename);
    if (imported.only_model && !options.only) options.only = std::vector{*imported.only_model};
    restoring.emplace(target, options).load()(*imported.reader);
  });
  target.ranks.each_however_long("restore(source=)", [&] {
    if (restoring) restoring->apply(*imported.reader, restored);
  });
}

}  // namespace

void restore_source(RunDirectory& run, const RestoreTarget& target, const RestoreOptions& options,
                    Restored& restored) {
  const auto new_cache = [&] {
    return run.path() / target.ranks.decide("restore(source=)", scratch_name);
  };
  if (const ForeignSource source(options.source.value_or(Path()), run.disk(), new_cache(),
                                 target.ranks, target.topology);
      source.is_foreign())
    return restore_foreign(source, run.disk(), target, options, restored);
  Location place(options.source.value_or(Path()), run.shared_disk(), new_cache(), target.ranks,
                 target.topology);
  place.finder->loads_in_place = true;
  Restoring restoring(target, options);
  Choice choice = restoring.choice();
  choice.rolls_back_once = false;
  restoring.apply(place.load(choice, restoring.load()), restored);
  target.ranks.each("restore(source=)", [] {});  // No rank reads the cache any more.
}

Restored restore_run(RunDirectory& run, const RestoreTarget& target,
                     const RestoreOptions& options) {
  require(!(options.best && options.step), "a restore takes a step or the best, not both");
  require(!options.rename || options.source, "rename applies to source=, which was not given");
  selected(target.state, options);  // A misspelt name is refused even with nothing to load.
  CheckpointFinder finder(run, target.mirror, target.ranks, target.topology);
  finder.loads_in_place = true;
  finder.keeps_shared_files = true;
  Restoring restoring(target, options.source ? RestoreOptions{} : options);
  Restored restored{finder.load_first_good(restoring.choice(), restoring.load())};
  const CheckpointFinder::Found& found = restored.found;
  if (found.passed) {
    log_info(
        "resuming from before step {}, because the script's work after that step, such as an "
        "evaluation, was interrupted and must run again",
        found.passed->step);
  }
  if (options.step && !options.source && !found.is_explicit && target.ranks.leads()) {
    log_info(
        "this run was already rolled back to step {}, so it resumes from its newest checkpoint. To "
        "roll back again, pass again=True.",
        *options.step);
  }
  if (found.id) {
    restoring.apply(*finder.stored, restored);
  } else if (options.source) {
    restore_source(run, target, options, restored);
  }
  return restored;
}

}  // namespace dlrt
