#include "checkpoint/mirror/run_identity.h"

#include "checkpoint/format/file_names.h"
#include "checkpoint/run/default_directory.h"
#include "support/hash.h"
#include "support/mounts.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// Two jobs that start a run at the same moment can leave two, and the manifests then decide.
std::optional<std::string> marked_id(const auto& names) {
  std::vector<std::string> ids;
  for (const std::string& name : names) {
    if (is_token(run_id_file.middle(name))) ids.emplace_back(run_id_file.middle(name));
  }
  return ids.size() == 1 ? std::optional(ids.front()) : std::nullopt;
}

std::optional<Provenance> newest_provenance(const RunDirectory& run) {
  for (const CheckpointId& id : run.list()) {
    try {
      return load_manifest(run.disk(), run.path() / id.name()).provenance;
    } catch (const CorruptionError&) {  // NOLINT(bugprone-empty-catch): an older one says the same.
    }
  }
  return std::nullopt;
}

void refuse_if_unmounted(const RunDirectory& run, const Store& mirror) {
  if (const auto point = bare_mount_point_above(run.disk(), mirror.location)) {
    fail<CheckpointError>(
        "the mirror {} is under {}, which is listed in /etc/fstab but is not mounted. Mount it.",
        mirror.location, point->string());
  }
  if (const Path marker = run.path() / mirror_marker(mirror); run.disk().status(marker)) {
    fail<CheckpointError>(
        "the mirror {} held this run before, but is now empty. Check that its file system is "
        "mounted. If its contents are permanently lost, delete {} to upload the run again from "
        "this disk.",
        mirror.location, marker.string());
  }
}

/// For places of which one has no id: a checkpoint that both have tells, or else the status does.
bool hold_one_run(const RunDirectory& run, Store& mirror, const Listing& listing) {
  bool has_namesakes = false;
  for (const CheckpointId& id : run.list()) {
    if (!listing.has(id)) continue;
    const std::string key = key_of(id, manifest_name);
    try {
      const std::string theirs = encode_manifest(decode_manifest(mirror.read({key}, {})[key]));
      if (theirs == encode_manifest(load_manifest(run.disk(), run.path() / id.name()))) return true;
      has_namesakes = true;
    } catch (const CorruptionError&) {  // NOLINT(bugprone-empty-catch): it tells nothing.
    }
  }
  const Provenance newest = newest_provenance(run).value_or(Provenance{});
  const bool began_without_id =
      newest.lineage.ancestors.empty() || newest.lineage.ancestors.front().job.empty();
  return !has_namesakes && began_without_id && run.status_field("mirror") == mirror.location;
}

}  // namespace

std::string run_id_of(const RunDirectory& run) {
  if (const auto id = marked_id(run.names())) return *id;
  return newest_provenance(run).value_or(Provenance{}).run;
}

std::string run_id_of(Store& mirror, const Listing& listing) {
  std::vector<std::string> keys;
  for (const auto& [key, status] : listing.objects) keys.push_back(key);
  if (const auto id = marked_id(keys)) return *id;
  for (const CheckpointId& id : listing.checkpoints()) {
    Summaries summaries;
    listing.summarize(mirror, summaries, {id}, /*manifests=*/true, {});
    if (const auto& found = summaries[id.name()].entry.description) return found->provenance.run;
  }
  return "";
}

std::string mirror_marker(const Store& mirror) {
  return mirror_file.around(hash_of(mirror.location).substr(0, 16));
}

std::string common_run_id(const RunDirectory& run, Store& mirror, const Listing& listing) {
  if (listing.newest_generation() == 0 && !is_url(mirror.location))
    refuse_if_unmounted(run, mirror);
  if (listing.newest_generation() == 0 && is_directory_for_url(run.path()) &&
      run.shows(mirror_marker(mirror))) {
    fail<CheckpointError>(
        "{0} has been emptied, but this machine still has a copy of its run in {1}. To start "
        "afresh, delete that directory. To "
        "upload the run again, move it elsewhere, and pass it as the directory, with "
        "mirror=\"{0}\".",
        mirror.location, run.path().string());
  }
  std::string here = run_id_of(run);
  const std::string there = run_id_of(mirror, listing);
  if (!here.empty() && here == there) return here;
  // A download that was cut off leaves a checkpoint's name with no manifest, which tells nothing.
  const bool has_own = newest_provenance(run).has_value();
  const bool needs_evidence =
      (has_own || !here.empty()) && (!listing.checkpoints().empty() || !there.empty());
  const bool is_one_run =
      !needs_evidence || ((here.empty() || there.empty()) &&
                          (has_own ? hold_one_run(run, mirror, listing)
                                   : run.status_field("mirror") == mirror.location));
  if (!is_one_run) {
    const auto named = [](const std::string& id) { return id.empty() ? "no id" : id.substr(0, 8); };
    fail<CheckpointError>(
        "{} and the mirror {} hold different runs ({} and {}). Nothing was changed. Give this run "
        "its own mirror; or, to resume the mirror's run, use an empty local directory.",
        run.path().string(), mirror.location, named(here), named(there));
  }
  return here.empty() ? there : here;
}

}  // namespace dlrt
