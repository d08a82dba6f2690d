#include "checkpoint/mirror/stranded_uploads.h"

#include <set>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/file_upload.h"
#include "checkpoint/mirror/run_identity.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr const char* rescue_purpose = "the check for checkpoints that were not uploaded";

/// Returns whether it is now in the mirror, and a resume point.
bool upload_if_whole(Store& mirror, const RunDirectory& run, RankGroup& ranks, bool keeps,
                     const CheckpointId& id) {
  FileSystem& disk = run.disk();
  const Path checkpoint = run.path() / id.name();
  Keys files;
  std::shared_ptr<const ResumeNote> note;
  const auto report = [&]() -> std::string {
    if (!keeps || !disk.exists(checkpoint)) return "";
    try {
      const Manifest manifest = load_manifest(disk, checkpoint);
      note = run.read_note(id);
      files = files_of(manifest);
      const size_t count = files.size();
      std::erase_if(files,
                    [&](const auto& file) { return !disk.status(locate(disk, checkpoint, file)); });
      return packed(hash_of(encode_manifest(manifest)), count, pack(files),
                    !note || note->is_ready());
    } catch (const CorruptionError&) {
      return "";
    }
  };
  // Gives the rank that is to add the manifest, and whether it is a resume point.
  const auto conclude = [&](const std::vector<std::string>& reports) -> std::string {
    const auto first = std::ranges::find_if_not(reports, &std::string::empty);
    if (first == reports.end()) return "";
    const Fields lead = unpack(*first);
    std::set<std::string> found;
    bool is_ready = true;
    for (const std::string& text : reports) {
      if (text.empty()) continue;
      const Fields fields = unpack(text);
      if (fields.at(0) != lead.at(0)) return "";
      for (const std::string& file : unpack(fields.at(2))) found.insert(file);
      is_ready = is_ready && fields.at(3) == "true";
    }
    return found.size() == std::stoull(lead.at(1)) ? packed(first - reports.begin(), is_ready) : "";
  };
  const std::string verdict = ranks.combine(rescue_purpose, report, conclude);
  if (verdict.empty()) return false;

  try {
    ranks.each_however_long(rescue_purpose, [&] {
      if (files.empty()) return;
      const Sent sent = send_files(mirror, run, {id, files}, {});
      if (!sent.damage.empty()) throw CorruptionError(sent.damage);
      if (note) mirror.put({{.key = note_file.of(id), .text = encode_note(*note)}}, {});
      const std::string metrics = metrics_file.of(id);
      if (disk.status(run.path() / metrics)) mirror.put({{metrics, run.path() / metrics}}, {});
    });
  } catch (const CorruptionError& damage) {
    if (ranks.leads()) warn("skipped a damaged checkpoint: {}.", damage.what());
    return false;
  }
  ranks.each(rescue_purpose, [&] {
    if (ranks.rank() != std::stoi(unpack(verdict).at(0))) return;
    mirror.put({{key_of(id, manifest_name), checkpoint / manifest_name}}, {});
  });
  if (ranks.leads())
    log_info("uploaded step {} from the nodes' disks to {}", id.step, mirror.location);
  return unpack(verdict).at(1) == "true";
}

}  // namespace

void upload_stranded(Store& mirror, const RunDirectory& run, RankGroup& ranks,
                     StorageTopology topology) {
  const bool keeps = topology.keeper == ranks.rank();
  const auto look = [&]() -> std::string {
    Fields names;
    if (!keeps || (run.list().empty() && run_id_of(run).empty())) return pack(names);
    const Listing listing = list_store(mirror);
    common_run_id(run, mirror, listing);
    const std::vector<CheckpointId> there = listing.checkpoints();
    for (const CheckpointId& id : run.list()) {
      if (run.is_partial(id) && (there.empty() || id.newer_than(there.front())))
        names.push_back(id.name());
    }
    return pack(names);
  };
  const auto merge = [](const std::vector<std::string>& lists) {
    std::set<std::string> names;
    for (const std::string& list : lists) {
      for (const std::string& name : unpack(list)) names.insert(name);
    }
    return pack({names.begin(), names.end()});
  };
  std::vector<CheckpointId> ids;
  for (const std::string& name : unpack(ranks.combine(rescue_purpose, look, merge))) {
    ids.push_back(CheckpointId::parse(name).value_or(CheckpointId{}));
  }
  std::ranges::sort(ids, &CheckpointId::newer_than);
  for (const CheckpointId& id : ids) {
    if (upload_if_whole(mirror, run, ranks, keeps, id)) return;
  }
}

}  // namespace dlrt
