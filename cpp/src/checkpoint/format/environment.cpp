#include "checkpoint/format/environment.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "support/cuda_runtime.h"
#include "support/device.h"
#include "support/variables.h"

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

const char* on_or_off(bool setting) {
  return setting ? "on" : "off";
}

const char* tf32_in(at::Float32Op op) {
  return on_or_off(at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
                   at::Float32Precision::TF32);
}

const char* reduction(at::CuBLASReductionOption option) {
  using enum at::CuBLASReductionOption;
  if (option == AllowReducedPrecisionWithSplitK) return "of reduced precision";
  return option == DisallowReducedPrecisionAllowSplitK ? "of full precision" : "not split";
}

const char* determinism() {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms()) return "off";
  return context.deterministicAlgorithmsWarnOnly() ? "warn_only" : "on";
}

/// What chooses the kernels of a GPU.
Environment cuda_environment() {
  static const Environment versions = cuda::versions();
  const at::Context& context = at::globalContext();
  Environment all{{"cudnn.benchmark", on_or_off(context.benchmarkCuDNN())},
                  {"cudnn.deterministic", on_or_off(context.deterministicCuDNN())},
                  {"cudnn.enabled", on_or_off(context.userEnabledCuDNN())},
                  {"fp16.accumulation", on_or_off(context.allowFP16AccumulationCuBLAS())},
                  {"fp16.reduction", reduction(context.allowFP16ReductionCuBLAS())},
                  {"bf16.reduction", reduction(context.allowBF16ReductionCuBLAS())},
                  {"sdp.flash", on_or_off(context.userEnabledFlashSDP())},
                  {"sdp.mem_efficient", on_or_off(context.userEnabledMemEfficientSDP())},
                  {"sdp.cudnn", on_or_off(context.userEnabledCuDNNSDP())},
                  {"tf32.matmul", tf32_in(at::Float32Op::MATMUL)},
                  {"tf32.conv", tf32_in(at::Float32Op::CONV)},
                  {"tf32.rnn", tf32_in(at::Float32Op::RNN)}};
  for (const char* name : {"CUBLAS_WORKSPACE_CONFIG", "NCCL_NVLS_ENABLE", "NCCL_ALGO", "NCCL_PROTO",
                           "NVIDIA_TF32_OVERRIDE"})
    all[name] = variable(std::getenv, name).value_or("unset");
  all.insert(versions.begin(), versions.end());
  return all;
}

Environment environment_with(int ranks, bool uses_accelerator) {
  static const std::string cpu = processor();
  Environment all{
      {"accelerator", "none"},          {"cpu", cpu},
      {"deterministic", determinism()}, {"dlrt", DLRT_VERSION},
      {"ranks", std::to_string(ranks)}, {"threads", std::to_string(at::get_num_threads())},
      {"torch", TORCH_VERSION}};
  const auto type = at::getAccelerator();
  if (!uses_accelerator || !type) return all;
  static const std::string models = gpu_models();
  all["accelerator"] = DeviceTypeName(*type, true) + models;
  if (type == c10::kCUDA) all.merge(cuda_environment());
  return all;
}

}  // namespace

Environment current_environment(int ranks) {
  return environment_with(ranks, !devices_in_use().empty());
}

std::vector<std::string> changes_since(const Environment& recorded, int ranks) {
  // A script may restore before it first uses its device.
  const auto used = recorded.find("accelerator");
  const bool will_use = used != recorded.end() && used->second != "none" && accelerator_count() > 0;
  std::vector<std::string> changes;
  for (const auto& [name, now] : environment_with(ranks, will_use || !devices_in_use().empty())) {
    const auto then = recorded.find(name);
    if (then != recorded.end() && then->second != now) {
      changes.push_back(fmt::format("{} was {} and is now {}.", name, then->second, now));
    }
  }
  return changes;
}

}  // namespace dlrt
