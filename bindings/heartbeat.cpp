#include "support/heartbeat.h"
#include "bindings.h"

namespace dlrt::bindings {

void bind_heartbeat(py::module_& module) {
  py::class_<heartbeat::LongWork>(module, "LongWork").def(py::init());
}

}  // namespace dlrt::bindings
