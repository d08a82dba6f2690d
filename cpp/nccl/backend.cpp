// The NCCL backend, which is the only file that needs the CUDA Toolkit's and NCCL's headers. It is
// compiled into each program that links dlrt::nccl, so that no other user of dlrt needs them.
#include "dlrt/distributed.h"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace {

c10::intrusive_ptr<c10d::Backend> make_nccl(const dlrt::detail::BackendRequest& request) {
  const auto options = NcclBackend::Options::create();
  if (request.timeout) options->timeout = *request.timeout;
  return c10::make_intrusive<NcclBackend>(request.store, request.rank, request.size, options);
}

const bool nccl_is_registered = (dlrt::detail::set_nccl_factory(make_nccl), true);

}  // namespace
