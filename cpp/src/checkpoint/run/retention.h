#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/run/resume_note.h"

// Which of a run's checkpoints are kept. Pure: it touches no file.
namespace dlrt {

/// What is known of a checkpoint in one place.
struct Entry {
  CheckpointId id;
  Metrics metrics;
  std::shared_ptr<const Description> description;  ///< Null if the manifest has not been read.
  std::shared_ptr<const ResumeNote> note;          ///< Null if it has none.
  bool damaged = false;                            ///< Takes no good checkpoint's place.
  bool pinned = false;                             ///< By `dlrt pin`.
  bool unpinned = false;                           ///< By `dlrt unpin`.
  bool held = false;       ///< Never deleted, as a link is, or one whose metrics are unreadable.
  bool abandoned = false;  ///< It is marked as rolled back.
  bool evaluated = false;  ///< A job that does not train has begun to evaluate it.
  bool fragment = false;   ///< An earlier job's, of which this disk has only a part.

  /// It was saved just now, and may yet prove to be no resume point. So it replaces none.
  bool provisional = false;

  const std::string* job() const { return description ? &description->provenance.job : nullptr; }
  /// Whether it is a continuous save that nobody has shown an interest in.
  bool is_transient() const {
    return description && description->provenance.is_transient && !evaluated && metrics.empty();
  }
  bool is_resume_point() const { return !note || note->is_ready(); }
};

/// Sets what `entry` has from its markers, given a way to tell whether a name is there.
void read_markers(Entry& entry, const std::function<bool(const std::string&)>& exists);

/// Ascending, each once.
std::vector<int64_t> steps_of(std::span<const Entry> entries);

/// The entries that have a usable value of the metric, best first. Of a result that was recorded
/// twice, as when a resumed run evaluates again, the newer comes first.
std::vector<Entry> ranked(std::span<const Entry> newest_first, const Best& best);

/// The lineage of that job's newest good checkpoint, or with no `job`, of anyone's. Null if none.
const Lineage* newest_lineage(std::span<const Entry> newest_first, const std::string* job);

/// The names of the checkpoints that stay whatever their age: by `policy`, by the rules of earlier
/// jobs, by `dlrt pin`, or as the last to hold an entry of the state.
std::set<std::string> pinned(std::span<const Entry> newest_first, const Lineage& lineage,
                             const Retention& policy);

/// The checkpoints to delete, oldest first: only such as `lineage` has replaced.
std::vector<CheckpointId> expired(std::span<const Entry> newest_first, const Lineage* lineage,
                                  const Retention& policy);

}  // namespace dlrt
