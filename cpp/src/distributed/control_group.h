#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "distributed/control_plane.h"
#include "dlrt/stop_signal.h"

namespace dlrt {

/// A rank has halted (see `Agreement`), so there will be no more exchanges.
class Halted : public Error {
 public:
  Halted() : Error("the run has stopped on a preemption notice") {}
};

/// One object on each rank, such as the checkpoint managers of a run, acting as one. Thread safe.
/// It answers for this rank as long as the job lives, even once it is itself destroyed.
class ControlGroup {
 public:
  ControlGroup(std::shared_ptr<ControlPlane> job, const std::string& kind);

  ControlPlane& job() const { return *job_; }
  const std::string& name() const;
  int rank() const { return job_->member.rank; }
  int size() const { return job_->member.size; }

  /// Asks that all ranks act at a step to come.
  void request(Action action);
  /// Requests `wanted`, counts a step, and says what all ranks do at it.
  Action step(Action wanted);

  /// As `step`, with `Agreement::move_to`.
  std::optional<int64_t> move_to(int64_t steps, Action wanted);

  /// Stops all ranks wherever they are. True on the rank that was first to ask.
  bool halt();
  bool halted();

  /// Says that this rank's long work is over. With `wait`, returns once that is so on every rank,
  /// or one has halted, however long it takes. It does not wait for exchanges.
  void regroup(bool wait);

  /// Tells every rank, with no waiting. Of what is said on one subject, the first word stands.
  void announce(const std::string& subject, const std::string& text);
  std::optional<std::string> announcement(const std::string& subject);

  /// Each rank gives a text, and all get what `combine`, on rank 0, makes of them. It must not
  /// throw. Every rank must make the same exchanges in the same order, one at a time, and
  /// `purpose` is what shows that they do.
  using Combine = std::function<std::string(std::vector<std::string>& texts)>;
  std::string exchange(const std::string& purpose, const std::string& text, const Combine& combine);
  void barrier(const std::string& purpose);
  /// Takes no part in the next exchange, which then fails at once on the other ranks.
  void withdraw(const std::string& purpose);

 private:
  struct Shared;
  void request_and_wait(ControlPlane::Lock& lock, Action wanted);

  std::shared_ptr<ControlPlane> job_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace dlrt
