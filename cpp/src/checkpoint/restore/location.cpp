#include "checkpoint/restore/location.h"

#include "checkpoint/run/foreign_files.h"
#include "checkpoint/save/standalone_directory.h"
#include "support/report.h"

namespace dlrt {

Location::Location(const std::string& location, const std::shared_ptr<FileSystem>& disk,
                   const Path& cache, RankGroup& ranks, StorageTopology topology) {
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

CheckpointReader& Location::load(const Choice& choice, const CheckpointFinder::Load& load) {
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
