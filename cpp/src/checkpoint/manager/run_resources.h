#pragma once

#include <memory>

#include "checkpoint/mirror/mirror.h"
#include "checkpoint/run/committer.h"
#include "checkpoint/run/revocable_rule.h"
#include "checkpoint/state/random_state.h"
#include "checkpoint/state/script_start.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// What the parts of one manager share. Each part keeps references to just those that it uses.
struct RunResources {
  RunResources(const Path& directory, State objects, CheckpointOptions options)
      : state(std::move(objects)),
        keep_rule(options.retention.keep_rule),
        retention(with_revocable_rule(options)),
        resumes_in_place(options.resumes_in_place),
        watcher(options.watcher),
        observer(options.meter ? options.meter : std::make_shared<RunObserver>()),
        ranks(options.job),
        random(options.generators),
        start(state),
        run(options.file_system ? options.file_system : local_file_system(), directory),
        staging(options.staging_bytes ? static_cast<size_t>(*options.staging_bytes)
                                      : default_staging_bytes()),
        estimator(watcher && ranks.leads() ? watcher->notice_seconds() : std::nullopt),
        mirror(options.mirror ? std::make_unique<Mirror>(options, run, estimator) : nullptr),
        store(mirror ? &mirror->store() : nullptr),
        committer(run, ranks, mirror.get(), estimator, options) {
    if (mirror) staging.set_recall([this] { mirror->return_staging(); });
  }
  RunResources(const RunResources&) = delete;
  ~RunResources() {
    staging.set_recall([] {});
  }  // The mirror goes first.

  const State state;
  RevocableRule keep_rule;
  const Retention retention;
  const bool resumes_in_place;
  std::shared_ptr<StopSignal> watcher;          ///< Null if there is none, and after closing.
  const std::shared_ptr<RunObserver> observer;  ///< Never null.
  RankGroup ranks;
  RandomState random;
  ScriptStart start;
  RunDirectory run;
  Staging staging;
  DeadlineEstimator estimator;
  const std::unique_ptr<Mirror> mirror;  ///< Or null.
  Store* const store;                    ///< The mirror's.
  Committer committer;

 private:
  const Retention& with_revocable_rule(CheckpointOptions& options) const {
    options.retention.keep_rule = keep_rule.handle();
    return options.retention;
  }
};

}  // namespace dlrt
