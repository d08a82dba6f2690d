#include "support/elastic_agent.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fstream>
#include <sstream>

#include "support/report.h"
#include "support/variables.h"

namespace dlrt::elastic_agent {
namespace {

std::atomic<bool> has_notice = false;

/// A file of /proc, with a space before each entry.
std::string entries_of(pid_t process, const char* name) {
  std::ifstream file(fmt::format("/proc/{}/{}", process, name));
  std::string text;
  for (std::string entry; std::getline(file, entry, '\0');) text += " " + entry;
  return text;
}

pid_t parent_of(pid_t process) {
  const std::string status = entries_of(process, "status");
  const size_t place = status.find("\nPPid:");
  return place == std::string::npos ? 0 : std::stoi(status.substr(place + 6));
}

/// Whether the value behind `name` is like 2:4, and not like 2 or 2:2.
bool has_range(const std::string& text, const std::string& name) {
  const size_t start = text.find(name);
  if (start == std::string::npos) return false;
  std::istringstream value(text.substr(std::min(start + name.size() + 1, text.size())));
  int least = 0;
  int most = 0;
  return value >> least && value.get() == ':' && value >> most && most > least;
}

/// The agent that has started this process, if its job may change its number of nodes.
std::optional<pid_t> find_agent() {
  if (std::getenv("TORCHELASTIC_RUN_ID") == nullptr) return std::nullopt;
  // A shell or `dlrt run` may stand between, and has the variables that the agent gave it.
  for (pid_t process = getppid(); process > 0; process = parent_of(process)) {
    const std::string environment = entries_of(process, "environ");
    if (environment.find(" TORCHELASTIC_RUN_ID=") != std::string::npos) continue;
    const bool is_elastic = has_range(entries_of(process, "cmdline"), " --nnodes") ||
                            has_range(environment, " PET_NNODES");
    return is_elastic ? std::optional(process) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

void require_resizable() {
  if (!find_agent()) return;
  // Agents that share a store tell a new node of it only in their first round, so it waits for
  // ever.
  const bool is_shared = variable(std::getenv, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (is_shared || variable(std::getenv, "TORCHELASTIC_MAX_RESTARTS") == "0") {
    fail(
        "torchrun was given a range of nodes, but as it was started it would {}. Start it as: "
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --max-restarts=100 ...",
        is_shared ? "hang when a node arrives" : "end the job when a node leaves");
  }
}

void noticed() {
  has_notice = true;
}

void leave_if_noticed() {
  if (const auto agent = has_notice.exchange(false) ? find_agent() : std::nullopt) {
    fmt::print(stderr, "dlrt: this node leaves the job, which goes on without it.\n");
    kill(*agent, SIGTERM);  // On a signal, it leaves the rendezvous open for the others.
  }
}

}  // namespace dlrt::elastic_agent
