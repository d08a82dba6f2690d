#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace dlrt::bindings;
  bind_errors(module);
  bind_state(module);
  bind_spot(module);
  bind_meter(module);
  bind_checkpoint(module);
  bind_checkpointer(module);
  bind_amp(module);
  bind_image_ops(module);
  bind_data(module);
  bind_loader(module);
  bind_streaming(module);
  bind_samples(module);
  bind_digest(module);
  bind_world(module);
  bind_drill(module);
  bind_heartbeat(module);
  bind_tuning(module);
}
