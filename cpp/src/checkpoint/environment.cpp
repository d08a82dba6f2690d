#include "checkpoint/environment.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <fstream>

namespace dlrt {
namespace {

/// Kernels are chosen by the processor's model as well as by its instruction set.
std::string processor() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  std::string line;
  while (std::getline(cpuinfo, line)) {
    if (line.starts_with("model name")) {
      return fmt::format("{} ({})", line.substr(line.find(':') + 2), at::get_cpu_capability());
    }
  }
  return at::get_cpu_capability();
}

}  // namespace

Environment current_environment() {
  static const std::string cpu = processor();
  return {{"cpu", cpu},
          {"dlrt", DLRT_VERSION},
          {"ranks", "1"},
          {"threads", std::to_string(at::get_num_threads())},
          {"torch", TORCH_VERSION}};
}

std::vector<std::string> changes_since(const Environment& recorded) {
  std::vector<std::string> changes;
  for (const auto& [name, now] : current_environment()) {
    const auto then = recorded.find(name);
    if (then != recorded.end() && then->second != now) {
      changes.push_back(fmt::format("{} was {} and is {}.", name, then->second, now));
    }
  }
  return changes;
}

}  // namespace dlrt
