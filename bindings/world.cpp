#include <torch/csrc/utils/device_lazy_init.h>

#include <cstdlib>

#include "bindings.h"
#include "c10d/buckets.h"
#include "c10d/store.h"
#include "distributed/control_plane.h"
#include "distributed/determinism.h"
#include "distributed/exit.h"
#include "distributed/start.h"
#include "support/device.h"

namespace dlrt::bindings {
namespace {

auto plain_world(const World& world) {
  return std::tuple(world.rank, world.size, world.local_rank, world.device);
}

/// Through pybind11's conduit, since torch's pybind11 may keep its types in another registry.
bool settle_python_buckets(py::handle reducer) {
  const py::capsule type(&reducer_type(), typeid(std::type_info).name());
  const py::object address = reducer.attr("_pybind11_conduit_v1_")(
      py::bytes(PYBIND11_PLATFORM_ABI_ID), type, py::bytes("raw_pointer_ephemeral"));
  if (address.is_none()) return false;
  settle_buckets(*static_cast<c10d::Reducer*>(address.cast<py::capsule>().get_pointer()));
  return true;
}

bool has_loaded_graph_trees() {
  const py::gil_scoped_acquire lock;
  return py::module_::import("sys").attr("modules").contains("torch._inductor.cudagraph_trees");
}

}  // namespace

void bind_world(py::module_& module) {
  set_frontend({.start_devices = [](c10::DeviceType type) { torch::utils::device_lazy_init(type); },
                .compiles_graphs = has_loaded_graph_trees});
  module.def("start_job", [](std::optional<std::string> backend, std::optional<double> timeout,
                             bool deterministic) {
    const Started started =
        run([&] { return start_job({std::move(backend), timeout, deterministic}, open_kv_store); });
    return std::tuple(plain_world(started.world), started.backend, started.launch.host,
                      started.launch.port, started.prefix);
  });
  module.def(
      "adopt_job", [](const std::string& group, int rank, int size, std::optional<double> timeout) {
        run([&] { adopt_job(size > 1 ? kv_store_of_group(group) : nullptr, rank, size, timeout); });
      });
  module.def("ask_ranks",
             [](const std::string& group, int rank, int size, const std::string& subject,
                const std::string& text, const Verdict& verdict, double seconds) {
               return run([&] {
                 return ask_ranks(*kv_store_of_group(group)->within(subject), rank, size, text,
                                  verdict, seconds);
               });
             });
  module.def("count_collectives_of", [](const std::string& group) { count_collectives_of(group); });
  module.def("take_over", [] { return plain_world(run(take_over)); });
  module.def("leave_job", [] { run([] { leave_job(); }); });
  module.def("end_group",
             [](bool succeeded, std::function<void()> destroy, std::function<void()> abort) {
               run([&] {
                 // What is left of Python's exit does not touch a group that another thread still
                 // holds.
                 if (!end_group(succeeded, std::move(destroy), std::move(abort)))
                   on_exit(exit_at_once, nullptr);
               });
             });
  module.attr("DEFAULT_TIMEOUT") = default_timeout;
  module.def("timeout_or_default", timeout_or_default);
  module.def("make_deterministic", make_deterministic);
  module.def("require_deterministic_group", require_deterministic_group);
  module.def("settle_buckets", settle_python_buckets);
}

}  // namespace dlrt::bindings
