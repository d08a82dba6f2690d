#pragma once

#include "distributed/control_plane.h"
#include "support/heartbeat.h"

namespace dlrt {

/// Pools the ranks' heartbeats on rank 0, which tells all whether any rank makes progress and who
/// is behind, and logs a straggler. So a node whose ranks only wait is not taken for hung.
/// Every rank calls it once for a job. Nothing is sent unless rank 0 has a heartbeat.
heartbeat::Exchange exchange_progress(const std::shared_ptr<ControlPlane>& job);

}  // namespace dlrt
