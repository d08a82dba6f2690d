#include "c10d/gloo.h"

// torch links Gloo in, but ships none of its headers, and the build supplies empty ones. This is
// all that torch's header needs of them: it holds these types only by pointer, and nothing here
// makes or calls one.
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);  // NOLINT(readability-identifier-naming)
};
namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace dlrt {

c10::intrusive_ptr<c10d::Backend> make_gloo(const detail::BackendRequest& request) {
  using Gloo = c10d::ProcessGroupGloo;
  return c10::make_intrusive<Gloo>(
      request.store, request.rank, request.size,
      Gloo::Options::create_default(request.timeout.value_or(kProcessGroupDefaultTimeout)));
}

}  // namespace dlrt
