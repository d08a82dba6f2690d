#include "dlrt/world.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include <cstdlib>
#include <string_view>

#include "host/cores.h"
#include "support/report.h"

namespace dlrt {

World init() {
  // The innermost launcher's word counts. SLURM's is the step's, which only srun sets.
  for (const char* name :
       {"WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* size = std::getenv(name);
    if (size == nullptr || *size == '\0') continue;
    if (std::string_view(size) == "1") break;
    fail("dlrt.init() sets up one process, but {} is {}. Launch a single process.", name, size);
  }

  const char* threads = std::getenv("OMP_NUM_THREADS");
  if (threads == nullptr || *threads == '\0') {
    at::set_num_threads(usable_cores(allowed_cpus(), "/"));
  }

  World world;
  if (const auto type = at::getAccelerator(); type && at::accelerator::deviceCount() > 0) {
    world.device = c10::Device(*type, at::accelerator::getDeviceIndex());
  }
  return world;
}

}  // namespace dlrt
