#include <unistd.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "c10d/gloo.h"
#include "c10d/store.h"
#include "distributed/control_plane.h"
#include "distributed/exit.h"
#include "distributed/start.h"
#include "dlrt/distributed.h"
#include "support/report.h"

namespace dlrt {
namespace {

detail::BackendFactory nccl_factory = nullptr;

/// Never destroyed, since by then CUDA would be gone.
c10::intrusive_ptr<c10d::ProcessGroup>& default_group() {
  static auto* group = new c10::intrusive_ptr<c10d::ProcessGroup>;
  return *group;
}

/// Called once CUDA has started, so that this runs before its own handler does.
void leave_at_exit() {
  static const pid_t owner = getpid();
  const auto leave = [](int status, void*) {
    if (getpid() != owner) return;  // A forked child has none of the threads.
    const auto destroy = [] { default_group()->shutdown(); };
    if (!end_group(status == 0, destroy, [] { default_group()->abort(); }))
      exit_at_once(status, nullptr);
  };
  on_exit(leave, nullptr);
}

c10::intrusive_ptr<c10d::ProcessGroup> make_group(const Started& started,
                                                  const InitOptions& options) {
  const World& world = started.world;
  detail::BackendRequest request{c10::make_intrusive<c10d::HashStore>(), world.rank, world.size};
  if (world.size > 1) {
    request.store = c10::make_intrusive<c10d::PrefixStore>(
        started.prefix, connect_store(started.launch, options.timeout.value_or(default_timeout)));
  }
  if (options.timeout) {
    request.timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::chrono::duration<double>(*options.timeout));
  }
  auto group = c10::make_intrusive<c10d::ProcessGroup>(request.store, world.rank, world.size);
  request.store = c10::make_intrusive<c10d::PrefixStore>("backend", request.store);

  using Type = c10d::ProcessGroup::BackendType;
  const bool needs_nccl = started.backend == "nccl" && (world.size > 1 || options.backend);
  if (needs_nccl && nccl_factory == nullptr) {
    fail(
        "this program was built without the NCCL backend. Link it to dlrt::nccl, or set the "
        "backend to \"gloo\".");
  }
  if (started.backend == "nccl" && nccl_factory != nullptr) {
    group->setBoundDeviceId(world.device);
    group->setDefaultBackend(Type::NCCL);
    group->setBackend(c10::kCUDA, Type::NCCL, nccl_factory(request));
    return group;
  }
  const c10::intrusive_ptr<c10d::Backend> gloo = make_gloo(request);
  group->setDefaultBackend(Type::GLOO);
  for (const auto type : {c10::kCPU, c10::kCUDA}) group->setBackend(type, Type::GLOO, gloo);
  return group;
}

}  // namespace

void detail::set_nccl_factory(BackendFactory factory) {
  nccl_factory = factory;
}

World init(const InitOptions& options) {
  if (default_group()) return current_world();
  InitOptions chosen = options;
  chosen.timeout = timeout_or_default(options.timeout);
  const Started started = start_job(chosen, open_kv_store);
  if (started.backend.empty()) return started.world;
  default_group() = make_group(started, chosen);
  count_collectives_of(default_group());
  leave_at_exit();
  return started.world;
}

c10::intrusive_ptr<c10d::ProcessGroup> World::group() {
  return default_group();
}

c10::intrusive_ptr<c10d::Store> World::store() {
  return group() ? group()->getStore() : nullptr;
}

}  // namespace dlrt
