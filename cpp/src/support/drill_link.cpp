#include "support/drill_link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "dlrt/world.h"
#include "support/report.h"

namespace dlrt::drill_link {
namespace {

/// Mirrored by `Page` in python/dlrt/_drill/child.py.
struct Page {
  std::atomic<int64_t> drill_pid;
  std::atomic<int64_t> ceiling;
  std::atomic<int64_t> step;
  std::atomic<int64_t> first_step;  ///< -1 until a manager reports.
  std::atomic<int64_t> has_watcher;
  std::atomic<int64_t> stopped;
  std::array<std::atomic<int64_t>, 256> pids;  ///< By rank.
};

Page* map_page() {
  const char* path = std::getenv("DLRT_DRILL_PAGE");
  if (path == nullptr) return nullptr;
  const int descriptor = open(path, O_RDWR | O_CLOEXEC);
  void* mapped = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  if (mapped == MAP_FAILED) fail("cannot open {}. Unset DLRT_DRILL_PAGE outside a drill.", path);
  return static_cast<Page*>(mapped);
}

Page* shared_page() {
  static Page* const page = map_page();
  return page;
}

std::atomic<bool> has_noticed = false;
std::atomic<bool> has_manager = false;
std::atomic<int64_t> checks = 0;

}  // namespace

void starts_at(int64_t step) {
  has_manager = true;
  if (Page* page = shared_page(); page != nullptr && page->first_step < 0) page->first_step = step;
}

void reached(int64_t step) {
  Page* page = shared_page();
  if (page == nullptr) return;
  const auto rank = static_cast<size_t>(current_world().rank);
  if (rank < page->pids.size()) page->pids[rank] = getpid();
  if (rank == 0) page->step = step;
  while (step >= page->ceiling && !has_noticed &&
         kill(static_cast<pid_t>(page->drill_pid), 0) == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void checked() {
  Page* page = shared_page();
  if (page == nullptr) return;
  page->has_watcher = 1;
  if (!has_manager) reached(++checks);
}

void noticed() {
  has_noticed = true;
}

void stopped() {
  if (Page* page = shared_page()) page->stopped = 1;
}

}  // namespace dlrt::drill_link
