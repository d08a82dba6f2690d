#include "dlrt/world.h"

#include "bindings.h"

namespace dlrt::bindings {

void bind_world(py::module_& module) {
  module.def("init", [] {
    const World world = run(init);
    return std::tuple(world.rank, world.size, world.local_rank, world.device);
  });
}

}  // namespace dlrt::bindings
