#include "checkpoint/restore/foreign_source.h"

#include "checkpoint/format/file_names.h"
#include "checkpoint/load/safetensors_reader.h"
#include "checkpoint/run/foreign_files.h"
#include "storage/stores.h"
#include "support/report.h"

namespace dlrt {

ForeignSource::ForeignSource(std::string location, FileSystem& disk, Path cache, RankGroup& ranks,
                             StorageTopology topology)
    : location_(std::move(location)), disk_(disk), cache_(std::move(cache)), path_(location_) {
  if (!is_url(location_) && location_.ends_with(".safetensors.index.json"))
    path_ = absolute_directory(path_).parent_path();
  const auto look = [&] { return std::to_string(static_cast<int>(find_kind())); };
  kind_ = static_cast<Kind>(std::stoi(ranks.decide("restore(source=)", look)));
  if (!is_foreign() || !is_url(location_)) return;
  const std::string name = path_.filename();
  path_ = cache_ / name;
  ranks.each_however_long("restore(source=)", [&] {
    if (topology.keeper != ranks.rank()) return;
    owns_cache_ = true;
    try {
      store_for_url(location_.substr(0, location_.rfind('/')))->get({name}, cache_);
    } catch (...) {
      remove_tree(disk_, cache_);
      throw;
    }
  });
  // With no such object, it may be a run whose name only looks like a file's.
  if (ranks.decide("restore(source=)", [&] { return disk_.status(path_) ? "file" : ""; }).empty()) {
    kind_ = Kind::Dlrt;
    return;
  }
  ranks.await(cache_.parent_path(), [&] { return !disk_.list(cache_).empty(); });
}

ForeignSource::~ForeignSource() {
  try {
    if (owns_cache_) remove_tree(disk_, cache_);
  } catch (const std::system_error& error) {
    send_warning(std::string("cannot delete ") + error.what());
  }
}

ForeignSource::Kind ForeignSource::find_kind() const {
  if (is_url(location_))
    return has_checkpoint_extension(path_) || path_.extension() == ".bin" ? Kind::File : Kind::Dlrt;
  if (disk_.status(path_)) return path_.filename() == manifest_name ? Kind::Dlrt : Kind::File;
  // A run may hold exported weights beside its checkpoints.
  for (const DirectoryEntry& entry : disk_.list(path_)) {
    if (entry.name == manifest_name || CheckpointId::parse(entry.name)) return Kind::Dlrt;
  }
  if (disk_.status(path_ / ".metadata")) return Kind::DcpFolder;
  return is_safetensors_folder(disk_, path_) ? Kind::SafetensorsFolder : Kind::Dlrt;
}

ImportedFile ForeignSource::open(const RestoreOptions& options) const {
  require(!options.step && !options.best, "{} is a single checkpoint, so leave out the step",
          location_);
  if (kind_ == Kind::SafetensorsFolder || path_.extension() == ".safetensors")
    return open_safetensors(disk_, path_);
  if (!options.importer) {
    fail<CheckpointError>(
        "cannot read {} from C++. Convert it to safetensors, or set RestoreOptions::importer.",
        location_);
  }
  return options.importer(path_);
}

}  // namespace dlrt
