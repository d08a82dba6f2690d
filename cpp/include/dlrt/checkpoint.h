#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dlrt/retention.h"
#include "dlrt/run_observer.h"
#include "dlrt/stateful.h"
#include "dlrt/stop_signal.h"
#include "dlrt/world.h"

namespace dlrt {

class FileSystem;
class SaveHandle;

/// The objects that a checkpoint holds, by name.
using State = std::vector<std::pair<std::string, std::shared_ptr<Stateful>>>;

/// What may still be waiting to be copied when `save` returns. Tensors on the CPU never are.
enum class Overlap {
  None,      ///< Nothing: the training stream waits for the whole copy.
  Optimizer  ///< An optimizer's state; or all of it, if the device has room for a second copy.
};

struct CheckpointOptions {
  std::optional<int64_t> every_steps;         ///< `step` saves at each multiple of this.
  std::optional<double> every_seconds = 600;  ///< It also saves this long after the last save.
  std::optional<int64_t> max_steps;           ///< The last step, which is always saved.
  Retention retention;                        ///< Which checkpoints are kept.
  std::shared_ptr<StopSignal> watcher;        ///< After its notice, `step` saves and stops.
  Overlap overlap = Overlap::Optimizer;       ///< What a save may copy while training goes on.
  /// The most staging memory to hold. By default the node's ranks share half of its memory, or of
  /// the cgroup's limit.
  std::optional<int64_t> staging_bytes;
  /// More random generators, which are saved as torch's own are, and reset after an evaluation.
  std::shared_ptr<Stateful> generators;
  /// Replaces the disk in dlrt's own tests.
  std::shared_ptr<FileSystem> file_system;
  /// The ranks that save together. Each must make its managers in the same order, and make the same
  /// calls to them, apart from `poll`, `wait`, `steps` and those of a `SaveHandle`. Null for a
  /// manager that one rank uses alone.
  std::shared_ptr<ControlPlane> job = current_job();
  /// A directory that outlives the instance, or `s3://bucket/prefix`. Checkpoints are copied there
  /// in the background, and restored from there. With one, the ranks need not share their
  /// directory. In a job of `dlrt aws submit`, the default is a place in the job's own mirror.
  std::optional<std::string> mirror;
  /// For how many seconds `wait` and `close` retry a mirror that keeps failing.
  double mirror_timeout = 300;
  /// Keeps tensors that do not change in files that checkpoints share.
  bool skip_unchanged = true;
  /// A `Meter`. The manager counts its steps, times the saves for it, and closes it.
  std::shared_ptr<RunObserver> meter;
  /// Also saves between the saves of `every_seconds`, as often as costs 1% of the time, but no more
  /// often than this many seconds. Each such checkpoint is deleted once there is a newer one.
  std::optional<double> continuous_seconds = 30;
  /// The names of the other files and folders in the run's directory that the mirror gets, and that
  /// a restore brings back. By default that is all but the hidden ones.
  std::optional<std::vector<std::string>> mirror_files;
  /// For a trainer that saves its own place in its loop, and goes on from there after a restore.
  /// Every save is then a resume point, and what follows it is not noted.
  bool resumes_in_place = false;
};

/// Gives the name to load a saved key under, or nothing to leave it out.
using RenameKey = std::function<std::optional<std::string>(const std::string& key)>;

/// The content of a checkpoint that another library wrote.
struct ImportedFile {
  Value tree;  ///< A dict: one model's `state_dict`, or several objects' by their names.
  /// Reads a box of one of the tree's tensors that has no data, and is on the meta device.
  std::function<at::Tensor(const at::Tensor& tensor, const std::vector<int64_t>& offset,
                           const std::vector<int64_t>& shape)>
      read;
};

struct RestoreOptions {
  /// This step, in place of the newest. A run is rolled back to it once: a later job whose first
  /// restore names the same step resumes from the newest.
  std::optional<int64_t> step;
  bool best = false;  ///< The best by `Retention::keep_best`, in place of the newest.
  /// What to start from while this run has no checkpoint: another run or checkpoint, a safetensors
  /// file, or a Hugging Face folder of them. Once this run has one, that is resumed in full, and
  /// every option here is ignored.
  std::optional<std::filesystem::path> source;
  std::optional<std::vector<std::string>> only;  ///< Load just these entries of the state.
  bool strict = true;  ///< If false, load what matches and warn of the rest.
  bool again = false;  ///< Go back to `step` or the best even if an earlier job has.
  /// For `source`: is given each key of a model, and each entry's name that the state lacks.
  RenameKey rename;
  /// Opens a `source` that is another kind of file, or a torch.distributed.checkpoint folder.
  /// Python passes one for torch's formats.
  std::function<ImportedFile(const std::filesystem::path& path)> importer;
};

/// Saves a run in the background and brings it back to the same bits.
///
/// Calls from several threads are safe, and run one at a time. A failure in the background is
/// thrown, once, by the next call. Failures are `CheckpointError`s.
class CheckpointManager {
 public:
  /// Keeps checkpoints of `state` in `directory`. It touches no file yet, and a job that only
  /// restores leaves the directory as it is. A URL is taken as the mirror of a directory that dlrt
  /// chooses.
  CheckpointManager(const std::filesystem::path& directory, const State& state,
                    const CheckpointOptions& options = {});
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager();  ///< Waits for saves in flight, and warns of one that failed.

  /// Loads the newest good checkpoint and returns its step, or 0 if none was ever saved.
  int64_t restore(const RestoreOptions& options = {});

  std::filesystem::path directory() const;    ///< The local one.
  std::optional<std::string> mirror() const;  ///< Its path or URL, if the run has one.
  /// The same in a run's directory, mirror and manifests. Empty until a restore has found it or
  /// the first step has made it.
  std::optional<std::string> run_id() const;

  /// Has `step` save at each multiple of `steps`, and then call `callback` as an evaluation. If
  /// that is interrupted, the restore calls it again. Every job must register the same ones in one
  /// order.
  void every(int64_t steps, std::function<void(const SaveHandle&)> callback);

  /// Counts one step, and saves if one is due. After a notice, saves and throws `Preempted`; or
  /// leaves that to the next `fence`, if the script may do more for this step after the call.
  void step();
  int64_t current_step() const;  ///< The steps counted so far, in this job and earlier ones.
  bool done() const;             ///< True from `max_steps` on.

  /// Saves now, in the background. A given step becomes `current_step`. In a loop with no `step`,
  /// it also stops the run after a notice.
  SaveHandle save(std::optional<int64_t> step = std::nullopt);

  /// Says that an optimizer is about to step, and waits until the last save no longer reads it.
  /// See `Stateful::fenced`. Call it too before each replay of a CUDA graph that holds an update.
  /// For tensors on a device it is the current stream that waits, and not the caller.
  void fence();

  /// Says that other weights, such as an average, are about to be loaded into a model. The manager
  /// keeps the trained ones for the final save. For a small model it needs no telling.
  void keep_weights();

  /// Saves, and sees to it that a resume neither skips the evaluation nor repeats what came before.
  /// `end_evaluating` must follow unless this throws; it puts the random state back.
  SaveHandle begin_evaluating();
  /// With several ranks it waits for the others, and throws `Preempted` if one stops in `poll`.
  /// After an exception, pass false: it then does not wait, and in a destructor does not throw.
  void end_evaluating(bool finished = true);
  /// While evaluating: after a notice, waits for the commit and throws `Preempted`.
  void poll();

  /// Until every save so far is durable, and the mirror has all that is kept.
  void wait();
  std::vector<int64_t> steps() const;  ///< Those here or in the mirror, ascending, each once.

  /// The normal end of a run: saves any unsaved steps, waits, and frees the staging memory and the
  /// watcher. Only reading is possible afterwards.
  void finish() { close(true); }
  /// After an error, pass false: it then starts no save, and does not call the run finished.
  void close(bool finished = true);

 private:
  friend class SaveHandle;
  class Impl;
  std::shared_ptr<Impl> impl_;
};

struct PendingSave;

/// One save. Safe to copy, and to use from any thread.
class SaveHandle {
 public:
  std::filesystem::path path() const;         ///< Where it is, once committed.
  void wait() const;                          ///< Until it is on this disk. Throws if it failed.
  void record(const Metrics& metrics) const;  ///< Stores rank 0's, for `keep_best`.

 private:
  friend class CheckpointManager;
  SaveHandle(std::weak_ptr<CheckpointManager::Impl> manager, std::shared_ptr<PendingSave> pending)
      : manager_(std::move(manager)), pending_(std::move(pending)) {}

  std::weak_ptr<CheckpointManager::Impl> manager_;
  std::shared_ptr<PendingSave> pending_;
};

struct LoadOptions {
  std::optional<int64_t> step;  ///< Of a run: this step, in place of the newest;
  std::optional<Best> best;     ///< or the best by this metric.
  std::optional<std::vector<std::string>>
      only;  ///< Just these entries, or parts such as "model/fc.bias".
};

/// A checkpoint, or a run's newest good one, in a directory or on S3. It comes in the form of
/// `read_checkpoint`, with the checkpoint's "name" too.
Value load(const std::string& location, const LoadOptions& options = {});

/// The newest checkpoint of a run, verified, as `{"step": …, "state": {name: …}}`, on the CPU.
/// Per-rank values there are rank 0's, and the other ranks' are listed under "ranks".
/// Unlike a restore, it needs no objects to load into and does not fall back.
Value read_checkpoint(const std::filesystem::path& directory);

}  // namespace dlrt
