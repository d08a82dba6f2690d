#include "checkpoint/save/commit_protocol.h"

#include "checkpoint/save/metadata_merge.h"
#include "checkpoint/save/writer.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// What rank 0 makes of the ranks' parts, and sends back to them.
struct PartsVerdict {
  enum class Kind { Complete, Torn, Inconsistent };

  Kind kind = Kind::Complete;
  int dissenter = 0;  ///< A rank whose state differs from rank 0's.
  std::vector<std::string> nonfinite;
  std::string manifest;  ///< Only if other disks need it.

  std::string encode() const {
    return packed(static_cast<int>(kind), dissenter, pack(nonfinite), manifest);
  }
  static PartsVerdict decode(const std::string& text) {
    const Fields fields = unpack(text);
    return {static_cast<Kind>(std::stoi(fields.at(0))), std::stoi(fields.at(1)),
            unpack(fields.at(2)), fields.at(3)};
  }
};

Path write_tensors(FileSystem& disk, Snapshot& snapshot, DedupIndex& dedup_index,
                   const Destination& destination) {
  snapshot.await_writing();
  Path directory = destination.begin();
  write_tensor_files(disk, directory, snapshot, dedup_index, destination.on_plain_file);
  snapshot.await_start();  // A rank with nothing to write still needs its fingerprints.
  return directory;
}

[[noreturn]] void throw_inconsistency(RankGroup& ranks, const std::string& purpose,
                                      const RankView& view, int dissenter) {
  throw CheckpointError(ranks.combine(
      purpose, [&] { return ranks.rank() == dissenter ? write_outline(view) : ""; },
      [&](const std::vector<std::string>& texts) {
        return fmt::format(
            "the state differs between ranks 0 and {}. Wrap state that is meant to differ between "
            "ranks in dlrt.PerRank.{}",
            dissenter, indented(disagreements(write_outline(view), texts[dissenter])));
      }));
}

SaveResult write_together(FileSystem& disk, RankGroup& ranks, Snapshot& snapshot,
                          const RankView& view, DedupIndex& dedup_index,
                          const Destination& destination) {
  Path directory;
  const auto write_part = [&]() -> std::string {
    try {
      directory = write_tensors(disk, snapshot, dedup_index, destination);
      const std::string text = encode_manifest(snapshot.manifest());
      write_text(disk, directory / part_name(ranks.rank()), text);
      disk.sync_directory(directory);
      return snapshot.intact() ? write_report(view, snapshot.manifest(), text) : "";
    } catch (...) {
      snapshot.abandon(std::current_exception());  // The trainer must not wait for the other ranks.
      throw;
    }
  };
  using Kind = PartsVerdict::Kind;
  Merged merged;
  const auto conclude = [&](const std::vector<std::string>& reports) -> std::string {
    if (std::ranges::count(reports, "") > 0) return PartsVerdict{Kind::Torn}.encode();
    merged = merge_reports(view, reports);
    if (merged.dissenter) return PartsVerdict{Kind::Inconsistent, *merged.dissenter}.encode();
    Manifest& manifest = merged.manifest;
    manifest.step = snapshot.manifest().step;
    manifest.environment = snapshot.manifest().environment;
    destination.complete(manifest);
    const std::string text = encode_manifest(manifest);
    if (destination.commit_on_each_disk)
      return PartsVerdict{.nonfinite = manifest.nonfinite, .manifest = text}.encode();
    write_text(disk, directory / manifest_name, text);
    destination.commit(manifest);
    return PartsVerdict{.nonfinite = manifest.nonfinite}.encode();
  };

  const std::string purpose = fmt::format("the save of step {}", snapshot.manifest().step);
  const auto verdict = PartsVerdict::decode(ranks.combine(purpose, write_part, conclude));
  if (verdict.kind == Kind::Torn) return {SaveOutcome::Torn};
  if (verdict.kind == Kind::Inconsistent)
    throw_inconsistency(ranks, purpose, view, verdict.dissenter);
  if (destination.commit_on_each_disk)
    destination.commit_on_each_disk(directory, verdict.manifest, merged.manifest);
  return {SaveOutcome::Committed, verdict.nonfinite};
}

}  // namespace

SaveResult write_checkpoint(FileSystem& disk, RankGroup& ranks, Snapshot& snapshot,
                            DedupIndex& dedup_index, const Destination& destination) {
  if (const std::optional<RankView>& view = snapshot.rank_view()) {
    try {
      return write_together(disk, ranks, snapshot, *view, dedup_index, destination);
    } catch (const Halted&) {
      return {SaveOutcome::Halted};
    } catch (const Abandoned&) {
      ranks.withdraw();  // The others must not wait for this rank's part.
      throw;
    }
  }
  const Path directory = write_tensors(disk, snapshot, dedup_index, destination);
  if (!snapshot.intact()) return {SaveOutcome::Torn};
  Manifest& manifest = snapshot.manifest();
  destination.complete(manifest);
  write_text(disk, directory / manifest_name, encode_manifest(manifest));
  destination.commit(manifest);
  return {SaveOutcome::Committed, manifest.nonfinite};
}

void abandon_if_stuck(Snapshot& snapshot, Staging& staging) {
  if (snapshot.start().passes_in_time()) return;
  staging.give_up_waiting();
  snapshot.abandon(std::make_exception_ptr(
      Abandoned(fmt::format("step {} was not saved, because the device has failed or is stuck, "
                            "perhaps in a collective. Earlier checkpoints are intact.",
                            snapshot.manifest().step))));
}

}  // namespace dlrt
