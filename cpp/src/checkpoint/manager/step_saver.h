#pragma once

#include <thread>

#include "checkpoint/manager/last_restore.h"
#include "checkpoint/manager/save_schedule.h"
#include "checkpoint/manager/shutdown.h"
#include "checkpoint/manager/step_counter.h"

namespace dlrt {

/// Saves the current step, waits for saves, and keeps the `StepCounter` true to what became of
/// them.
class StepSaver {
 public:
  StepSaver(RunResources& shared, RunClaim& claim, AsyncCheckpointer& checkpointer,
            Shutdown& shutdown, ResumePoints& points, const LastRestore& last_restore,
            StepCounter& steps, SaveSchedule& schedule);

  /// Comes before anything that writes. Claims the run, and throws a failure from the background.
  void begin_writing(bool has_work_to_lose);
  /// Whether the caller is the last one to have called that. Thread safe.
  bool is_training_thread() const { return std::this_thread::get_id() == training_thread_; }
  void note_restore();

  std::shared_ptr<PendingSave> save(AsyncCheckpointer::Plan plan);
  /// A save just after a step, whose note follows what the script does next.
  std::shared_ptr<PendingSave> save_step(bool may_overlap, bool is_explicit,
                                         bool is_transient = false);
  /// Whether a save that is due at no particular step should be made now.
  bool wants_save() const;
  /// Whether continuous saving is the only reason for it.
  bool wants_only_continuous_save() const;

  /// Makes the last save one that the script can rely on, if `pending` is null or stands for it.
  void rely_on(const PendingSave* pending);
  /// In one process, replaces a save that was torn. One of several ranks asks at its next step.
  void retake_if_torn();
  /// Waits for the saves in flight, and throws if one has failed.
  void drain();
  /// The same, and checks that the last one is on the disk.
  void wait_for_disk();
  /// Once an attempt has ended: throws its failure, or `Preempted` if a stop has dropped it.
  void check_outcome(const Attempt& attempt);
  void throw_failure();

  /// For a job that only evaluates: the one that trains is not to replace this checkpoint at once.
  void hold_for_evaluation(const CheckpointId& id);
  void record(const PendingSave& pending, const Metrics& metrics);

  // The ranks' states may differ, so they agree on answers that depend on them. Both first drain.
  bool as_on_rank_0(const char* purpose, bool answer);
  bool on_any_rank(const char* purpose, bool answer);

 private:
  void record_without_claim(const CheckpointId& id, Metrics metrics);

  RunObserver& observer_;
  RankGroup& ranks_;
  RunDirectory& run_;
  Mirror* mirror_;
  Store* store_;
  Committer& committer_;
  RunClaim& claim_;
  AsyncCheckpointer& checkpointer_;
  Shutdown& shutdown_;
  ResumePoints& points_;
  const LastRestore& last_restore_;
  StepCounter& steps_;
  SaveSchedule& schedule_;

  std::shared_ptr<PendingSave> last_save_;
  std::atomic<std::thread::id> training_thread_ = std::this_thread::get_id();
  bool is_observed_ = false;  ///< Whether the observer knows where the steps go on from.
};

}  // namespace dlrt
