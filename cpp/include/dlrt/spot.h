#pragma once

#include <chrono>
#include <csignal>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dlrt/error.h"
#include "dlrt/stop_signal.h"
#include "dlrt/world.h"

namespace dlrt {

/// A warning that the instance or the job is about to end.
struct Notice {
  /// `Rebalance` means save once and go on; every other kind means save and stop.
  enum class Kind { Interruption, Rebalance, Maintenance, Termination, Signal, Manual };

  Kind kind = Kind::Manual;  ///< What caused it.
  /// When the process is expected to end. A rebalance warning has no deadline.
  std::optional<std::chrono::system_clock::time_point> deadline;
};

/// The kind in lower case, such as "interruption".
const char* name_of(Notice::Kind kind);

/// Options of `SpotWatcher`.
struct SpotOptions {
  /// The metadata service, as `http://host[:port]`. If empty, it is found as docs/spot.md says.
  std::optional<std::string> endpoint;
  double interval = 2.0;  ///< Seconds between polls.
  /// The signals that count as a notice to stop. A second SIGINT goes to the previous handler, and
  /// so aborts.
  std::vector<int> signals{SIGTERM, SIGUSR1, SIGINT};
  double grace = 30.0;  ///< Seconds to the deadline of a notice that states none.
  /// Every rank of it must make its watchers in the same order. Null to watch alone.
  std::shared_ptr<ControlPlane> job = current_job();
};

/// Learns that the instance or the job is about to end, from EC2's metadata service and from
/// signals. Thread safe. Watchers may overlap, and close in any order.
class SpotWatcher final : public StopSignal {
 public:
  /// Starts polling, and installs the signal handlers.
  explicit SpotWatcher(const SpotOptions& options = {});
  SpotWatcher(const SpotWatcher&) = delete;
  SpotWatcher& operator=(const SpotWatcher&) = delete;
  ~SpotWatcher() override;

  /// In a job, every rank gets the same answer at the same call.
  Action check() override;
  Action check_alone() override;
  bool stopping() override;
  std::string stop_reason() override;
  std::optional<std::chrono::system_clock::time_point> stop_deadline() override;
  /// Two minutes less the interval where it asks the metadata service, and elsewhere `grace`.
  std::optional<double> notice_seconds() const override;

  /// The first notice to stop, or else a rebalance recommendation, or else nothing.
  std::optional<Notice> notice();

  /// Calls `callback` on the watcher's own thread for the current notice, if any, and each time
  /// `notice` changes.
  void on_notice(std::function<void(const Notice&)> callback);

  void trigger();            ///< Asks for a stop, as a signal would.
  [[noreturn]] void exit();  ///< Waits for all ranks, and throws `Preempted`.

  /// Stops polling and puts the signal handlers back. A notice that has come stays.
  void close();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace dlrt
