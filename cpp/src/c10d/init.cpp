#include <unistd.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "c10d/gloo.h"
#include "c10d/store.h"
#include "distributed/start.h"
#include "dlrt/distributed.h"
#include "support/report.h"

namespace dlrt {
namespace {

detail::BackendFactory nccl_factory = nullptr;

/// The default group, until the process ends.
struct DefaultGroup {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  pid_t owner = getpid();

  ~DefaultGroup() {
    if (getpid() == owner) {
      leave_job();
    } else {
      group.release();  // A forked child has none of its threads.
    }
  }
};

DefaultGroup& default_group() {
  static DefaultGroup instance;
  return instance;
}

c10::intrusive_ptr<c10d::ProcessGroup> make_group(const Started& started,
                                                  const InitOptions& options) {
  const World& world = started.world;
  detail::BackendRequest request{c10::make_intrusive<c10d::HashStore>(), world.rank, world.size};
  if (world.size > 1) {
    request.store = c10::make_intrusive<c10d::PrefixStore>(
        started.prefix, connect_store(started.launch, options.timeout.value_or(600)));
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
    fail("this program has no NCCL backend. Link it to dlrt::nccl, or ask for backend \"gloo\".");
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
  if (default_group().group) return current_world();
  const Started started = start_job(options);
  if (!started.backend.empty()) default_group().group = make_group(started, options);
  return started.world;
}

c10::intrusive_ptr<c10d::ProcessGroup> World::group() {
  return default_group().group;
}

c10::intrusive_ptr<c10d::Store> World::store() {
  return group() ? group()->getStore() : nullptr;
}

}  // namespace dlrt
