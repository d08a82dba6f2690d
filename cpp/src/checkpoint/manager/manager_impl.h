#pragma once

#include "checkpoint/manager/evaluation.h"
#include "checkpoint/manager/final_save.h"
#include "checkpoint/manager/run_end.h"
#include "checkpoint/manager/run_loader.h"

namespace dlrt {

/// `CheckpointManager` without the lock. It owns the parts, and calls them in the order that a
/// restore, a step and a close require. Each part uses only those that are declared before it.
class ManagerImpl {
 public:
  ManagerImpl(const Path& directory, const State& state, const CheckpointOptions& options);

  int64_t restore(const RestoreOptions& options);
  void step();
  std::shared_ptr<PendingSave> save(std::optional<int64_t> step);
  void wait();
  std::vector<int64_t> saved_steps();
  void close(bool finished);
  const Path& directory() const { return shared_.run.path(); }
  std::optional<std::string> mirror() const {
    return shared_.mirror ? std::optional(shared_.mirror->location()) : std::nullopt;
  }

  // What the state's objects report.
  void fence();
  void keep_weights();
  void note_epoch(const void* loader, EpochEvent event);

  // The parts that answer some of the manager's calls by themselves.
  RunObserver& observer() const { return *shared_.observer; }
  const RunClaim& claim() const { return claim_; }
  const StepCounter& steps() const { return steps_; }
  const RunLoader& loader() const { return loader_; }
  StepSaver& saver() { return saver_; }
  Evaluation& evaluation() { return evaluation_; }

 private:
  using Moment = ResumePoints::Moment;

  int64_t load_only(RestoreOptions options);
  void save_before_restore();
  void prepare_to_read();
  void begin_step(int64_t step, bool is_explicit_save);
  void stop_after_step();
  void save_at_end();

  RunResources shared_;
  StepCounter steps_;
  SaveSchedule schedule_;
  RunClaim claim_{shared_};
  AsyncCheckpointer checkpointer_;
  Shutdown shutdown_{shared_, claim_, checkpointer_};
  WeightGuard weights_{shared_.state};
  ResumePoints points_{shared_, weights_};
  RunLoader loader_{shared_, claim_, points_};
  LastRestore last_restore_{shared_, claim_, points_};
  StepSaver saver_{shared_, claim_,        checkpointer_, shutdown_,
                   points_, last_restore_, steps_,        schedule_};
  DivergenceCheck divergence_{shared_, saver_};
  Preemption preemption_{shared_, shutdown_, points_, steps_, saver_};
  Evaluation evaluation_{shared_,       claim_, checkpointer_, shutdown_,  points_,
                         last_restore_, steps_, saver_,        preemption_};
  FinalSave final_save_{shared_,  claim_,  checkpointer_, shutdown_,
                        weights_, points_, steps_,        saver_};
  RunEnd end_{shared_,       claim_, checkpointer_, shutdown_,  points_,
              last_restore_, steps_, saver_,        divergence_};

  bool has_restored_ = false;                 ///< Whether a restore has passed all its checks.
  std::optional<bool> checked_with_updates_;  ///< Set once the state has proved restorable.
};

}  // namespace dlrt
