#include "distributed/exit.h"

#include <unistd.h>

#include <cstdio>
#include <future>

#include "distributed/start.h"
#include "support/device.h"
#include "support/early_exit.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr std::chrono::seconds group_patience{10};

}  // namespace

bool end_group(bool succeeded, std::function<void()> destroy, std::function<void()> abort) {
  // Even for an abort, since the peers may need collectives that this rank has only queued.
  const bool is_idle = devices_respond();
  const bool is_agreed = leave_job(succeeded && is_idle && !has_stopped_early);
  const auto end = std::make_shared<std::packaged_task<void()>>(is_agreed ? std::move(destroy)
                                                                          : std::move(abort));
  std::future<void> ended = end->get_future();
  std::jthread thread = start_thread("dlrt-exit", [end] { (*end)(); });
  if (ended.wait_for(group_patience) == std::future_status::timeout) {
    thread.detach();
    warn("the process group did not shut down within {} s. Exiting anyway.",
         group_patience.count());
    return false;
  }
  try {
    ended.get();
  } catch (const std::exception& error) {
    warn("cannot shut down the process group: {}", error.what());
  }
  return true;
}

void exit_at_once(int status, void* /*unused*/) {
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace dlrt
