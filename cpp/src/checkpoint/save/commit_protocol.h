#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/save/dedup_index.h"
#include "checkpoint/save/rank_group.h"
#include "checkpoint/save/snapshot.h"
#include "checkpoint/save/writer.h"

namespace dlrt {

/// How a save has ended, if not in an error.
enum class SaveOutcome {
  Committed,  ///< It is durable.
  Torn,       ///< The state changed while it was being copied, so it was dropped.
  Halted,     ///< Another rank stopped the job first.
};

/// Where one checkpoint is written, and how it then becomes visible.
struct Destination {
  /// On each rank: the directory to write in, which no reader takes for a checkpoint yet.
  std::function<Path()> begin;
  /// On rank 0: adds what only the caller knows.
  std::function<void(Manifest&)> complete = [](Manifest&) {};
  /// On rank 0, once all files are durable, the manifest too: makes it visible, atomically.
  std::function<void(const Manifest&)> commit;
  /// If the ranks do not share a disk, each calls this in place of `commit`. It must write `text`,
  /// which is the manifest. Only rank 0 has that decoded.
  std::function<void(const Path& directory, const std::string& text, const Manifest&)>
      commit_on_each_disk;
  PlainFileListener on_plain_file;  ///< On each rank. It may be null.
};

struct SaveResult {
  SaveOutcome outcome = SaveOutcome::Committed;
  std::vector<std::string> nonfinite;  ///< The models' tensors that hold NaN or infinity.
};

/// Writes a snapshot as one atomic checkpoint. All ranks call it together: each writes its part and
/// reports it, and rank 0 then adds the manifest and commits. A failure on any is thrown on all.
SaveResult write_checkpoint(FileSystem& disk, RankGroup& ranks, Snapshot& snapshot,
                            DedupIndex& dedup_index, const Destination& destination);

/// After an error: if the snapshot waits for a device that no longer moves, has `write_checkpoint`
/// throw `Abandoned`.
void abandon_if_stuck(Snapshot& snapshot, Staging& staging);

}  // namespace dlrt
