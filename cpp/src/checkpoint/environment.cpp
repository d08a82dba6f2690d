#include "checkpoint/environment.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "support/device.h"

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

/// The models of the host's GPUs, as NVIDIA's driver names them.
std::string gpu_models() {
  std::set<std::string> models;
  std::error_code no_driver;
  for (const auto& gpu :
       std::filesystem::directory_iterator("/proc/driver/nvidia/gpus", no_driver)) {
    std::ifstream information(gpu.path() / "information");
    std::string label;
    std::string model;
    if (information >> label >> std::ws && label == "Model:" && std::getline(information, model)) {
      models.insert(model);
    }
  }
  return models.empty() ? "" : fmt::format(" ({})", fmt::join(models, ", "));
}

std::string accelerator() {
  const std::vector<c10::Device> devices = devices_in_use();
  if (devices.empty()) return "none";
  static const std::string models = gpu_models();
  return DeviceTypeName(devices.front().type(), true) + models;
}

}  // namespace

Environment current_environment(int ranks) {
  static const std::string cpu = processor();
  return {{"accelerator", accelerator()},
          {"cpu", cpu},
          {"dlrt", DLRT_VERSION},
          {"ranks", std::to_string(ranks)},
          {"threads", std::to_string(at::get_num_threads())},
          {"torch", TORCH_VERSION}};
}

std::vector<std::string> changes_since(const Environment& recorded, int ranks) {
  std::vector<std::string> changes;
  for (const auto& [name, now] : current_environment(ranks)) {
    const auto then = recorded.find(name);
    if (then != recorded.end() && then->second != now) {
      changes.push_back(fmt::format("{} was {} and is {}.", name, then->second, now));
    }
  }
  return changes;
}

}  // namespace dlrt
