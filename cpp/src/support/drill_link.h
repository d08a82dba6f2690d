#pragma once

#include <cstdint>

/// The training process's end of `dlrt drill`; outside a drill these calls do nothing.
///
/// The drill must know which step a run is at, and a short run must not finish before the
/// interruption meant for it arrives. So the two share a page, named by `DLRT_DRILL_PAGE`, where
/// the run posts its step and the drill sets a ceiling at which the run waits.
namespace dlrt::drill_link {

/// A manager is at `step`, having restored it or starting from nothing.
void starts_at(int64_t step);
/// A manager has counted `step`. Waits at the ceiling until a notice has come.
void reached(int64_t step);
/// A watcher was checked, which counts as a step unless a manager is counting.
void checked();
/// A watcher has learnt that the run must stop.
void noticed();
/// The run has saved, and is stopping on a notice.
void stopped();

}  // namespace dlrt::drill_link
