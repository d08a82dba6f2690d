#include "c10d/collectives.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "support/report.h"

namespace dlrt {
namespace {

/// Gloo's all-gather goes through a new buffer, and its broadcast works in place.
Collectives::Wait gather_by_broadcasts(c10d::ProcessGroup& group, const at::Tensor& into,
                                       const at::Tensor& from) {
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  for (int rank = 0; rank < group.getSize(); ++rank) {
    std::vector slice{into.narrow(0, rank * from.numel(), from.numel())};
    if (rank == group.getRank()) slice[0].copy_(from);
    works.push_back(group.broadcast(slice, {.rootRank = rank}));
  }
  return [works] {
    for (const auto& work : works) work->wait();
  };
}

}  // namespace

Collectives collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const auto alive = [weak = c10::weak_intrusive_ptr(group)] {
    c10::intrusive_ptr<c10d::ProcessGroup> found = weak.lock();
    if (!found) fail("the model's process group has been destroyed");
    return found;
  };
  const auto waiter = [](c10::intrusive_ptr<c10d::Work> work) -> Collectives::Wait {
    return [work = std::move(work)] { work->wait(); };
  };
  // These are the names that every supported torch has.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return {.rank = group->getRank(),
          .all_to_all =
              [=](at::Tensor into, at::Tensor from, std::vector<int64_t> into_sizes,
                  std::vector<int64_t> from_sizes) {
                return waiter(alive()->alltoall_base(into, from, into_sizes, from_sizes));
              },
          .all_gather =
              [=](at::Tensor into, at::Tensor from) {
                if (into.is_cpu()) return gather_by_broadcasts(*alive(), into, from);
                return waiter(alive()->_allgather_base(into, from));
              },
          .broadcast =
              [=](at::Tensor tensor) {
                std::vector tensors{std::move(tensor)};
                return waiter(alive()->broadcast(tensors));
              }};
#pragma GCC diagnostic pop
}

Collectives collectives_of(const std::string& name) {
  return collectives_of(c10d::resolve_process_group(name));
}

}  // namespace dlrt
