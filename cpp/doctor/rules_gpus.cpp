#include <algorithm>
#include <array>
#include <cctype>

#include "rules.h"
#include "support/report.h"
#include "tree.h"

namespace dlrt::doctor {
namespace {

/// The compute capability of an instance family's GPUs, times ten; 0 if it has none of NVIDIA's.
int64_t capability_of(const std::string& family) {
  constexpr std::array<std::pair<const char*, int>, 13> families{{{"p2", 37},
                                                                  {"g3", 52},
                                                                  {"p3", 70},
                                                                  {"g4dn", 75},
                                                                  {"g5g", 75},
                                                                  {"p4", 80},
                                                                  {"g5", 86},
                                                                  {"g6", 89},
                                                                  {"gr6", 89},
                                                                  {"p5", 90},
                                                                  {"p6-b300", 103},
                                                                  {"p6", 100},
                                                                  {"g7", 120}}};
  for (const auto& [prefix, capability] : families) {
    if (family.starts_with(prefix)) return capability;
  }
  return 0;
}

int64_t capability_of(const Facts& host) {
  int64_t lowest = no_limit;
  for (const Facts& gpu : host["torch"]["gpus"].items())
    lowest = std::min(lowest, gpu["capability"].count());
  return lowest != no_limit ? lowest : capability_of(instance_family(host));
}

int64_t major_of(const Facts& version) {
  return to_count(version.text().substr(0, version.text().find('.'))).value_or(0);
}

/// The open modules need Turing or later, and Blackwell needs them.
std::string install_driver(const Facts& host) {
  const int64_t capability = capability_of(host);
  const bool is_old = capability > 0 && capability < 75;
  if (host["container"].holds()) return "On the host, not in this container: dlrt doctor";
  if (host["family"].text() == "debian") {
    return fmt::format(
        "sudo apt-get install -y linux-headers-$(uname -r) nvidia-driver-580-server{} && sudo "
        "reboot",
        is_old ? "" : "-open");
  }
  const std::string stream = is_old ? "580-dkms" : "open-dkms";
  const std::string repository = host["family"].text() == "amazon"
                                     ? "amzn2023"
                                     : fmt::format("rhel{}", major_of(host["release"]));
  return fmt::format(
      "sudo dnf config-manager --add-repo "
      "https://developer.download.nvidia.com/compute/cuda/repos/{0}/$(uname -m | sed "
      "s/aarch64/sbsa/)/cuda-{0}.repo"
      " && sudo dnf install -y kernel-devel-$(uname -r) && sudo dnf module install -y "
      "nvidia-driver:{1} && sudo reboot",
      repository, stream);
}

std::string install_torch(const Facts& host, const char* build) {
  return fmt::format(
      "{} -m pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{}  "
      "# then install dlrt again",
      shell_word(host["python"]["executable"].text()), build);
}

/// Volta and older end at CUDA 12.6's builds, and Blackwell starts at 12.8's.
const char* build_for(const Facts& host) {
  const int64_t capability = capability_of(host);
  if (capability > 0 && capability < 75) return "cu126";
  if (major_of(host["gpu"]["driver"]) >= 580) return "cu130";
  return capability >= 100 ? "cu128" : "cu126";
}

void judge_absent_driver(const Facts& host, Findings& findings) {
  const Facts gpu = host["gpu"];
  const std::vector<std::string> kernels = gpu["kernels_with_module"].texts();
  const std::string kernel = host["kernel"].text();
  const std::string seen = fmt::format(
      "{}, and NVIDIA's kernel module is not loaded",
      gpu["count"].count() > 0 ? fmt::format("This host has {} GPU(s)", gpu["count"].count())
                               : "This is a " + host["instance_type"].text());
  constexpr const char* why =
      "No program can use the GPU, and many fall back to the CPU without a warning.";
  if (gpu["nouveau"].holds()) {
    findings.failure(
        "gpu-nouveau", seen + ": the open-source nouveau driver is using the GPU.", why,
        fmt::format("echo 'blacklist nouveau' | sudo tee /etc/modprobe.d/nouveau.conf && sudo {} "
                    "&& sudo reboot",
                    host["family"].text() == "debian" ? "update-initramfs -u" : "dracut --force"));
  } else if (kernels.empty()) {
    findings.failure("gpu-no-driver", seen + " or installed.", why, install_driver(host));
  } else if (std::ranges::count(kernels, kernel) == 0) {
    findings.failure(
        "gpu-module-stale",
        fmt::format("{}: it was built for {}, but the running kernel is {}.", seen, kernels.back(),
                    kernel),
        why,
        fmt::format("sudo {}-$(uname -r) && sudo dkms autoinstall && sudo modprobe nvidia",
                    host["family"].text() == "debian" ? "apt-get install -y linux-headers"
                                                      : "dnf install -y kernel-devel"));
  } else if (host["selinux"].holds()) {
    findings.failure("gpu-module-selinux", seen + ", though it is installed. SELinux is enforcing.",
                     "SELinux refuses a module whose file has the wrong label, as NVIDIA's .run "
                     "installer can leave it. "
                     "`sudo ausearch -m avc | grep nvidia` shows such a refusal.",
                     "sudo restorecon -R /lib/modules/$(uname -r) && sudo modprobe nvidia");
  } else {
    findings.failure("gpu-module-unloaded", seen + ", though it is installed.", why,
                     "sudo modprobe nvidia || sudo dmesg | tail");
  }
}

/// Machine code runs on later minor versions of its architecture, and PTX on anything later.
bool runs_on(const std::string& architecture, int64_t capability) {
  const std::vector<std::string> parts = split(architecture, "_");
  if (parts.size() != 2) return false;
  const int64_t built =
      to_count(parts[1].substr(0, parts[1].find_first_not_of("0123456789"))).value_or(no_limit);
  if (parts[1].ends_with('a')) return built == capability;
  return built <= capability && (parts[0] == "compute" || built / 10 == capability / 10);
}

/// Returns whether it found why torch cannot use the GPU.
bool judge_torch_build(const Facts& host, Findings& findings) {
  const Facts torch = host["torch"];
  const std::string version = torch["version"].text();
  if (!torch["cuda"].known()) {
    findings.failure("torch-without-cuda", fmt::format("torch {} was built without CUDA.", version),
                     "It cannot use this host's GPU.", install_torch(host, build_for(host)));
    return true;
  }
  const int64_t capability = capability_of(host);
  const std::vector<std::string> architectures = torch["architectures"].texts();
  if (capability > 0 && std::ranges::none_of(architectures, [&](const std::string& each) {
        return runs_on(each, capability);
      })) {
    findings.failure("gpu-architecture",
                     fmt::format("The GPU is sm_{}, but torch {} only has kernels for {}.",
                                 capability, version, fmt::join(architectures, ", ")),
                     "The first operation will fail with \"no kernel image is available\".",
                     install_torch(host, build_for(host)));
    return true;
  }
  // Any minor version runs on its major version's first driver.
  const int64_t cuda = major_of(torch["cuda"]);
  const int64_t needed = cuda >= 13 ? 580 : cuda == 12 ? 525 : 450;
  const Facts driver =
      host["gpu"][host["gpu"]["library_is_compatible"].holds() ? "library" : "driver"];
  if (!driver.known() || major_of(driver) >= needed) return false;
  findings.failure(
      "gpu-driver-old",
      fmt::format("The NVIDIA driver is version {}, but torch {} is built for CUDA {}, which needs "
                  "driver {} or later.",
                  driver.text(), version, torch["cuda"].text(), needed),
      "torch will see no GPU. Upgrade the driver, or install a torch for an older CUDA.",
      major_of(driver) >= 525 ? install_torch(host, build_for(host)) : install_driver(host));
  return true;
}

}  // namespace

void judge_gpus(const Facts& host, Findings& findings) {
  const Facts gpu = host["gpu"];
  if (gpu["count"].count() == 0 && capability_of(host) == 0) return;
  if (const int64_t capability = capability_of(host); capability > 0 && capability < 80) {
    findings.note(
        "gpu-no-bf16", fmt::format("The GPU is sm_{}, which has no native bf16.", capability),
        "torch.cuda.is_bf16_supported() still returns True, but bf16 is emulated and slow. Use "
        "fp16 with loss scaling, which is dlrt.MixedPrecision's default on this GPU.");
  }

  bool is_explained = host["torch"]["gpus"].items().empty();
  if (is_explained && !gpu["driver"].known()) {
    judge_absent_driver(host, findings);
  } else if (is_explained && host["container"].holds() && !gpu["has_device_files"].holds()) {
    findings.failure("gpu-not-passed",
                     "The host has a GPU and its driver, but this container has no /dev/nvidiactl.",
                     "Programs in this container cannot use the GPU.", "docker run --gpus all ...");
  } else if (is_explained && gpu["library"].known() && !gpu["library_is_compatible"].holds() &&
             gpu["library"].text() != gpu["driver"].text()) {
    findings.failure(
        "gpu-driver-mismatch",
        fmt::format("The loaded NVIDIA kernel module is version {}, but libcuda is version {}.",
                    gpu["driver"].text(), gpu["library"].text()),
        "The driver was upgraded while the old kernel module was loaded, so CUDA cannot start.",
        "sudo reboot");
  } else {
    is_explained = false;
  }

  if (!host["torch"]["version"].known() || judge_torch_build(host, findings) || is_explained)
    return;
  if (!host["torch"]["gpus"].items().empty()) return;
  if (const Facts visible = host["variables"]["CUDA_VISIBLE_DEVICES"]; visible.known()) {
    findings.failure(
        "gpu-hidden",
        fmt::format("torch sees no GPU, and CUDA_VISIBLE_DEVICES is \"{}\".", visible.text()),
        "That variable hides every GPU that it does not name.", "unset CUDA_VISIBLE_DEVICES");
  } else {
    findings.failure(
        "gpu-unusable",
        "The driver is loaded, but torch sees no GPU. " + host["torch"]["cuda_error"].text(),
        "On a host with NVSwitch, such as a p4d or a p5, CUDA does not start until the fabric "
        "manager runs.",
        "nvidia-smi; sudo systemctl restart nvidia-fabricmanager");
  }
}

}  // namespace dlrt::doctor
