#include <algorithm>

#include "rules.h"
#include "support/report.h"
#include "targets.h"

namespace dlrt::doctor {
namespace {

void judge_cpus(const Facts& host, Findings& findings) {
  const int64_t cores = host["cores"].count();
  if (const int64_t threads = host["torch"]["threads"].count(); threads > cores) {
    findings.warning(
        "threads",
        fmt::format("torch would use {} threads, on {} usable physical core(s).", threads, cores),
        "Threads that share a core slow each other down in every operation. dlrt.init() sets the "
        "right thread count, unless OMP_NUM_THREADS is set.",
        fmt::format("export OMP_NUM_THREADS={}", cores));
  }
  if (const int64_t gpus = std::ssize(host["torch"]["gpus"].items()); cores < 4 * gpus) {
    findings.note(
        "few-cores", fmt::format("There are {} physical core(s) for {} GPU(s).", cores, gpus),
        fmt::format(
            "There are only enough cores for {} loader worker(s) per GPU, which is too few to "
            "decode images in Python. Use a dataset from dlrt.data, or a larger instance.",
            std::max<int64_t>(host["vcpus"].count() / gpus - 1, 1)),
        "dlrt bench loader");
  }
  for (const std::string& governor : host["governors"].texts()) {
    if (governor == "performance") continue;
    findings.warning("governor", fmt::format("The CPU frequency governor is {}.", governor),
                     "A training loop that waits for the GPU looks idle, so the CPU lowers its "
                     "clock speed and is then slow to feed the GPU.",
                     by_tuning(host, ""));
  }
}

void judge_process(const Facts& process, Findings& findings) {
  if (!process.known()) return;
  const int64_t pid = process["pid"].count();
  const int64_t limit = process["file_limit"].count();
  if (const int64_t open = process["open_files"].count();
      open >= limit - limit / 5 || limit < open_files_target.enough) {
    findings.warning(
        "process-files",
        fmt::format("Process {} has {} files open, and its limit is {}.", pid, open, limit),
        "At the limit it fails with \"Too many open files\". Services do not inherit the limits of "
        "a login shell. If the count keeps growing, the script is probably holding on to batches "
        "from torch's DataLoader.",
        fmt::format("sudo prlimit --pid {} --nofile={}:", pid,
                    std::max(open_files_target.tuned, 2 * open)));
  }
  // One more is multiprocessing's own helper.
  if (const int64_t children = process["children"].count();
      children > process["vcpus"].count() + 1) {
    findings.warning(
        "process-workers",
        fmt::format("Process {} has {} child processes, on {} vCPU(s).", pid, children,
                    process["vcpus"].count()),
        "Using more loader workers than vCPUs costs memory and context switches, and is no faster.",
        fmt::format("Pass num_workers={}, divided by the number of ranks on this host.",
                    process["vcpus"].count()));
  }
}

void judge_limits(const Facts& host, Findings& findings) {
  if (const int64_t files = host["open_files"]["soft"].count(no_limit);
      files < open_files_target.enough) {
    const int64_t most = std::min(host["open_files"]["hard"].count(), open_files_target.tuned);
    const std::string for_now = most >= open_files_target.enough
                                    ? fmt::format("ulimit -n {}  # to make it permanent: ", most)
                                    : "";
    findings.warning(
        "open-files", fmt::format("Each process is limited to {} open files.", files),
        "torch's DataLoader uses a file descriptor for each tensor in flight, and NCCL uses "
        "several for each peer. A run that reaches the limit fails, often after hours.",
        for_now + by_tuning(host, fmt::format("--ulimit nofile={}", open_files_target.tuned)));
  }
  if (const int64_t locked = host["locked_bytes"].count(no_limit);
      locked != no_limit && host["efa"]["count"].count() > 0) {
    findings.failure("locked-memory",
                     fmt::format("Each process is limited to {} of locked memory, which is too "
                                 "little for this host's EFA.",
                                 in_units(static_cast<double>(locked))),
                     "EFA locks every buffer that it sends from, so NCCL will fail between nodes.",
                     by_tuning(host, "--ulimit memlock=-1"));
  }
  if (const int64_t shm = host["shm_bytes"].count(no_limit); shm < int64_t{1} << 30) {
    findings.warning("shared-memory",
                     fmt::format("/dev/shm has only {}.", in_units(static_cast<double>(shm))),
                     "NCCL and the workers of torch's loader pass data through it, and die with a "
                     "bus error when it is full.",
                     host["container"].holds() ? "docker run --shm-size=8g ...  # in Kubernetes: "
                                                 "an emptyDir with medium Memory at /dev/shm"
                                               : "sudo mount -o remount,size=50% /dev/shm");
  }
  if (const int64_t count = host["somaxconn"].count(no_limit); count < somaxconn_target.enough) {
    findings.warning(
        "somaxconn", fmt::format("net.core.somaxconn is {}.", count),
        "All ranks connect to rank 0 at once. If a job has more ranks than this limit, some "
        "connections are dropped, and startup is slow or times out.",
        by_tuning(host, fmt::format("--sysctl net.core.somaxconn={}", somaxconn_target.tuned)));
  }
  if (const int64_t count = host["netdev_max_backlog"].count(no_limit);
      count < backlog_target.enough) {
    findings.note("netdev-backlog", fmt::format("net.core.netdev_max_backlog is {}.", count),
                  "When the kernel passes packets between CPUs or into a container, it drops those "
                  "that overflow this queue. This matters only for NCCL over TCP.",
                  by_tuning(host, ""));
  }
}

}  // namespace

void judge_system(const Facts& host, Findings& findings) {
  judge_cpus(host, findings);
  judge_limits(host, findings);
  judge_process(host["process"], findings);
}

}  // namespace dlrt::doctor
