#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

/// Shows `dlrt run` whether this process makes progress. Anywhere else, these calls only count.
///
/// A thread keeps the process's status in a file of the folder that `DLRT_HEARTBEAT_DIR` names,
/// which python/_dlrt_tools/hangs.py reads. Progress is a step, the end of a `LongWork`, or any
/// tensor operation, so an evaluation need not announce itself.
namespace dlrt::heartbeat {

/// The run has completed `step` steps.
void reached(int64_t step);
/// A loop that may have no manager has come round again.
void looped();
/// No step is expected for now, as before the first.
void paused();

/// Work that may show no progress for a long time: a save, an evaluation or a compilation.
class LongWork {
 public:
  LongWork();
  LongWork(const LongWork&) = delete;
  LongWork& operator=(const LongWork&) = delete;
  ~LongWork();
};

struct Sample {
  int64_t tick = 0;      ///< By the wall clock, so all ranks sample at the same moments.
  int64_t position = 0;  ///< Steps plus collectives: the others wait for the rank with the fewest.
  int64_t step = 0;
  int64_t beats = 0;  ///< Grows with any progress.
  bool is_in_long_work = false;
};

/// What a rank knows of its whole job.
struct JobProgress {
  int64_t beats = 0;
  bool is_in_long_work = false;  ///< Whether any rank is.
  std::string behind;            ///< The ranks that the others wait for, in words, if any.
};

/// Is given each sample on the heartbeat's thread.
using Exchange = std::function<JobProgress(const Sample&)>;

/// This process is now that rank of a job. `exchange` is empty if it is alone.
void join(int rank, int size, Exchange exchange);
/// `count` gives the number of collectives that this rank has started. Any thread may call it.
void count_collectives_with(std::function<int64_t()> count);

}  // namespace dlrt::heartbeat
