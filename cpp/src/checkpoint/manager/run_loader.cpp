#include "checkpoint/manager/run_loader.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint/mirror/fetch.h"
#include "checkpoint/mirror/stranded_uploads.h"
#include "checkpoint/run/default_directory.h"
#include "checkpoint/run/foreign_files.h"
#include "storage/scratch.h"
#include "support/report.h"

namespace dlrt {

RunLoader::RunLoader(RunResources& shared, RunClaim& claim, ResumePoints& points)
    : state_(shared.state),
      retention_(shared.retention),
      ranks_(shared.ranks),
      random_(shared.random),
      start_(shared.start),
      run_(shared.run),
      staging_(shared.staging),
      mirror_(shared.mirror.get()),
      store_(shared.store),
      committer_(shared.committer),
      claim_(claim),
      points_(points) {}

RestoreTarget RunLoader::target(bool is_first) {
  return {state_, random_,           start_,  retention_, staging_, ranks_,
          store_, claim_.topology(), is_first};
}

Restored RunLoader::restore(const RestoreOptions& options) {
  is_loading_ = true;
  const auto end = c10::make_scope_exit([&] {
    is_loading_ = false;
    staging_.trim();
  });
  if (claim_.topology().count > 1 && !claim_.claimed())
    upload_stranded(*store_, run_, ranks_, claim_.topology());
  if (claim_.is_new_job()) start_.note();
  start_.forget_comparisons();
  Restored restored = restore_run(run_, target(claim_.is_new_job()), options);
  if (mirror_ != nullptr && claim_.is_new_job() && (restored.is_whole || !options.only))
    fetch_user_files(restored.found.listing);
  committer_.set_parent(restored.found.id, restored.own);
  claim_.note_restore(restored.found);
  points_.restart(restored);
  has_streamed_ =
      has_streamed_ || (restored.is_whole && store_ != nullptr &&
                        store_->memory_transfers() != nullptr && claim_.topology().count == 1);
  return restored;
}

void RunLoader::fetch_user_files(const Listing& on_rank_0) {
  const bool keeps_a_disk = claim_.topology().keeper == ranks_.rank();
  ranks_.each_however_long("the download of the run's other files", [&] {
    if (keeps_a_disk) mirror_->fetch_user_files(ranks_.leads() ? on_rank_0 : list_store(*store_));
  });
}

void RunLoader::complete_local_copies() {
  if (!has_streamed_) return;
  const std::vector<Entry> entries = run_.entries();
  const Lineage* lineage = newest_lineage(entries, nullptr);
  const auto pins = pinned(entries, lineage != nullptr ? *lineage : Lineage{}, retention_);
  for (const Entry& entry : entries) {
    if (!entry.damaged && (entry.id == committer_.parent() || pins.contains(entry.id.name())))
      complete_local_copy(entry.id);
  }
}

void RunLoader::complete_local_copy(const CheckpointId& id) const {
  if (!has_streamed_ || !run_.is_partial(id)) return;
  try {
    fetch_missing_files(run_, *store_, id);
  } catch (const Error& error) {
    warn("step {} is in the mirror, but not in {}: {}", id.step, run_.path().string(),
         error.what());
  }
}

int64_t RunLoader::load_only(const RestoreOptions& options) {
  is_loading_ = true;
  const auto end = c10::make_scope_exit([&] {
    is_loading_ = false;
    staging_.trim();
  });
  start_.forget_comparisons();
  Restored restored;
  if (options.source) {
    restore_source(run_, target(false), options, restored);
  } else {
    restored = restore_run(run_, target(false), options);
  }
  start_.apply_settings(ranks_.leads());
  return restored.step;
}

std::string RunLoader::check_fresh_start() {
  const std::string foreign = ranks_.decide("restore()", [&]() -> std::string {
    FileSystem& disk = run_.disk();
    std::vector<Path> places{run_.path()};
    if (store_ != nullptr && !is_url(store_->location)) places.emplace_back(store_->location);
    for (Path place : places) {
      while (!disk.exists(place) && place.has_relative_path()) place = place.parent_path();
      require_rename(disk, place);
    }
    if (run_.newest_generation() > 0) return "";
    return find_foreign_checkpoint(disk, run_.path()).value_or(Path());
  });
  if (ranks_.leads()) {
    const bool is_chosen_by_dlrt = store_ != nullptr && is_directory_for_url(run_.path());
    log_info("starting from step 0: {} has no checkpoint to resume from",
             is_chosen_by_dlrt ? store_->location : run_.path().string());
  }
  if (foreign.empty()) return "";
  std::string refusal = fmt::format(
      "{} is not a checkpoint of this run, so this run would start from step 0. To continue from "
      "it, pass it to "
      "restore(source=...), "
      "or load it yourself and call save(its step). To start afresh beside it, call save(0).",
      foreign);
  if (ranks_.leads()) send_warning(refusal);
  return refusal;
}

}  // namespace dlrt
