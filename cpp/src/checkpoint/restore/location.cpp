#include "checkpoint/restore/location.h"

#include "checkpoint/mirror/fetch.h"
#include "checkpoint/mirror/run_identity.h"
#include "checkpoint/run/foreign_files.h"
#include "checkpoint/save/standalone_directory.h"
#include "storage/scratch.h"
#include "support/report.h"

namespace dlrt {

Location::Location(const std::string& location, const std::shared_ptr<FileSystem>& disk,
                   const Path& cache, RankGroup& ranks, StorageTopology topology)
    : ranks_(ranks), cache_(cache), topology_(topology) {
  const bool is_remote = is_url(location);
  const Path path = is_remote
                        ? Path(store_for_url(location)->location)
                        : StandaloneDirectory(*disk, absolute_directory(location)).readable_path();
  if (!is_remote && disk->status(path)) {
    fail<CheckpointError>(
        "{} is a file, and dlrt's checkpoints are directories. If torch.save wrote it, read it "
        "with torch.load, or pass it to a CheckpointManager's restore(source=...).",
        path.string());
  }
  // Rank 0's answer, since another may see the disk as it was a while ago.
  const auto names_one = [&] {
    const bool is_named_so = CheckpointId::parse(path.filename().string()).has_value();
    return is_named_so || (!is_remote && disk->exists(path / manifest_name)) ? "yes" : "no";
  };
  if (ranks.decide("restore(source=)", names_one) == "yes") checkpoint = path.filename();
  const Path root = checkpoint ? path.parent_path() : path;
  if (is_remote) remote_ = store_for_url(root);
  owns_cache_ = is_remote && topology.keeper == ranks.rank();
  run = std::make_unique<RunDirectory>(disk, is_remote ? cache : root);
  finder = std::make_unique<CheckpointFinder>(*run, remote_.get(), ranks,
                                              is_remote ? topology : StorageTopology{});
}

Location::~Location() {
  try {
    if (owns_cache_) remove_tree(run->disk(), run->path());
  } catch (const std::system_error& error) {
    send_warning(std::string("cannot delete ") + error.what());
  }
}

std::string Location::find_in_mirror(const Choice& choice) const {
  const std::vector<CheckpointId> here = run->list();
  const auto is_partial = [&](const CheckpointId& id) { return run->is_partial(id); };
  std::string mirror = mirror_fetched_from(*run);
  if (mirror.empty() && std::ranges::none_of(here, is_partial)) return "";
  if (const std::string last = run->status_field("mirror"); !last.empty()) mirror = last;

  const auto is_whole = [&](const CheckpointId& id) {
    return std::ranges::count(here, id) > 0 && !is_partial(id);
  };
  const auto named = checkpoint ? CheckpointId::parse(*checkpoint) : std::nullopt;
  const auto local = std::ranges::find_if(here, [&](const CheckpointId& id) {
    return checkpoint ? id == named : choice.step.value_or(id.step) == id.step;
  });
  if (mirror.empty() || (!choice.best && local != here.end() && is_whole(*local))) return "";

  const std::unique_ptr<Store> store = open_store(mirror, run->shared_disk());
  try {
    common_run_id(*run, *store, list_store(*store));
    const auto id =
        checkpoint ? named : CheckpointFinder(*run, store.get(), ranks_).first_choice(choice);
    return id && !is_whole(*id) ? fmt::format("{}/{}", store->location, id->name()) : "";
  } catch (const Error& error) {
    fail<CheckpointError>("{} has only a part of its run, and the rest is in its mirror: {}",
                          run->path().string(), error.what());
  }
}

CheckpointReader& Location::load(const Choice& choice, const CheckpointFinder::Load& load) {
  const std::string elsewhere =
      remote_ ? "" : ranks_.decide("restore(source=)", [&] { return find_in_mirror(choice); });
  if (!elsewhere.empty()) {
    const Path cache = cache_.empty() ? scratch_.emplace().path / scratch_name() : cache_;
    in_mirror_ =
        std::make_unique<Location>(elsewhere, run->shared_disk(), cache, ranks_, topology_);
    in_mirror_->finder->loads_in_place = finder->loads_in_place;
    return in_mirror_->load({}, load);
  }
  if (checkpoint) {
    finder->load_one(*checkpoint, remote_ != nullptr, load);
  } else if (!finder->load_first_good(choice, load).id) {
    if (const auto foreign =
            remote_ ? std::nullopt : find_foreign_checkpoint(run->disk(), run->path())) {
      fail<CheckpointError>(
          "{} holds no checkpoint of dlrt's, but it has {}. A CheckpointManager's "
          "restore(source=...) can read that file, or a DCP folder.",
          finder->location(), foreign->string());
    }
    fail<CheckpointError>("{} holds no checkpoint. Check the path.", finder->location());
  }
  return *finder->stored;
}

}  // namespace dlrt
