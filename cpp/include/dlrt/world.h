#pragma once

#include <c10/core/Device.h>

namespace dlrt {

/// This process's place in a job.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  c10::Device device = c10::kCPU;
};

/// Picks the device, and gives torch one thread for each physical core that the process may use,
/// unless `OMP_NUM_THREADS` is set. Throws `Error` under a launcher with more than one process.
World init();

}  // namespace dlrt
