#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>
#include <string>

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace dlrt {

/// This process's place in a job.
struct World {
  int rank = 0;                    ///< This process's rank, from 0 to `size - 1`.
  int size = 1;                    ///< The number of ranks in the job.
  int local_rank = 0;              ///< This process's rank among those on the same host.
  c10::Device device = c10::kCPU;  ///< The device that this rank should train on.

  /// The process group, or null if `init` made none. To use it, include dlrt/distributed.h.
  static c10::intrusive_ptr<c10d::ProcessGroup> group();
  /// The group's key-value store, or null if `init` made no group.
  static c10::intrusive_ptr<c10d::Store> store();
};

/// Options of `init`.
struct InitOptions {
  /// "nccl" or "gloo"; by default NCCL if there is a GPU. NCCL needs the target `dlrt::nccl`.
  /// With no launcher, a group is made only if this is given.
  std::optional<std::string> backend;
  /// Seconds to wait for the other ranks, here and later. By default `DLRT_TIMEOUT`; or else 600,
  /// and torch's own limit for a collective.
  std::optional<double> timeout;
  /// Sets all that repeatable kernels and reductions need on a GPU. docs/gpu.md lists it.
  bool deterministic = false;
};

/// Picks the device, divides the cores among the host's ranks, and makes the process group. Throws
/// `Error` on every rank for what would otherwise hang. Once there is a group, it does nothing.
World init(const InitOptions& options = {});

/// What `init` returned, or one process on the CPU.
World current_world();

/// The connection through which the ranks' checkpoint managers and watchers coordinate.
class ControlPlane;
/// The control plane that `init` started, or null for one process.
std::shared_ptr<ControlPlane> current_job();

}  // namespace dlrt
