#include <algorithm>
#include <set>

#include "host/cores.h"
#include "probes.h"
#include "support/report.h"

namespace dlrt::doctor {
namespace {

/// The value in a file of `key: value` or `key=value` lines, with no quotes.
std::string field(const Tree& tree, const fs::path& file, std::string_view key) {
  for (const std::string& line : tree.lines(file)) {
    const size_t sign = line.find_first_of(":=");
    if (sign == line.npos || fmt::to_string(fmt::join(split(line.substr(0, sign)), " ")) != key)
      continue;
    return fmt::to_string(fmt::join(split(line.substr(sign + 1), " \t\"'"), " "));
  }
  return "";
}

/// From a list such as "0-3,8".
std::vector<int> cpus_of(const Tree& tree, const std::string& process) {
  std::vector<int> cpus;
  for (const std::string& range :
       split(field(tree, "/proc/" + process + "/status", "Cpus_allowed_list"), ",")) {
    const std::vector<std::string> ends = split(range, "-");
    for (int cpu = std::stoi(ends.at(0)); cpu <= std::stoi(ends.back()); ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

template <class T>
void add_if_known(Json& facts, const char* key, const std::optional<T>& value) {
  if (value) facts[key] = *value;
}

}  // namespace

void probe_system(const Tree& tree, Json& facts) {
  constexpr const char* release = "/etc/os-release";
  const std::string kin = field(tree, release, "ID") + " " + field(tree, release, "ID_LIKE");
  facts["distribution"] = field(tree, release, "PRETTY_NAME");
  facts["family"] = kin.starts_with("amzn")                            ? "amazon"
                    : mentions(kin, "rhel") || mentions(kin, "fedora") ? "rhel"
                                                                       : "debian";
  facts["release"] = field(tree, release, "VERSION_ID");
  facts["kernel"] = tree.read("/proc/sys/kernel/osrelease");
  facts["container"] = tree.has("/.dockerenv") || tree.has("/run/.containerenv") ||
                       tree.has("/var/run/secrets/kubernetes.io");
  facts["selinux"] = tree.read("/sys/fs/selinux/enforce") == "1";
  const bool is_nitro = tree.read("/sys/devices/virtual/dmi/id/board_asset_tag").starts_with("i-");
  facts["ec2"] = is_nitro || tree.read("/sys/hypervisor/uuid").starts_with("ec2");
  if (is_nitro) facts["instance_type"] = tree.read("/sys/devices/virtual/dmi/id/product_name");

  const std::vector<int> cpus = cpus_of(tree, "self");
  facts["cpu"] = field(tree, "/proc/cpuinfo", "model name");
  facts["vcpus"] = cpus.size();
  facts["cores"] = usable_cores(cpus, tree.root);
  std::set<std::string> governors;
  for (const int cpu : cpus)
    governors.insert(
        tree.read(fmt::format("/sys/devices/system/cpu/cpu{}/cpufreq/scaling_governor", cpu)));
  governors.erase("");
  facts["governors"] = governors;
  if (const auto memory = split(field(tree, "/proc/meminfo", "MemTotal")); !memory.empty()) {
    facts["memory_bytes"] = to_count(memory[0]).value_or(0) * 1024;
  }

  if (const auto files = tree.limit("self", "Max open files"))
    facts["open_files"] = {{"soft", files->soft}, {"hard", files->hard}};
  if (const auto locked = tree.limit("self", "Max locked memory"))
    facts["locked_bytes"] = locked->soft;
  add_if_known(facts, "somaxconn", tree.number("/proc/sys/net/core/somaxconn"));
  add_if_known(facts, "netdev_max_backlog", tree.number("/proc/sys/net/core/netdev_max_backlog"));
}

void probe_process(const Tree& tree, int64_t pid, Json& facts) {
  const std::string name = std::to_string(pid);
  const fs::path folder = "/proc/" + name;
  const auto files = tree.limit(name, "Max open files");
  if (!files) {
    fail<std::invalid_argument>(
        "there is no process {}. Find the training process's PID with `pgrep -a python`.", pid);
  }
  const size_t open = tree.list(folder / "fd").size();
  require(open > 0,
          "cannot list the open files of process {}. Run this command as the user who owns the "
          "process, or with sudo.",
          pid);
  size_t children = 0;
  for (const fs::path& thread : tree.list(folder / "task"))
    children += split(tree.read(thread / "children")).size();
  facts["process"] = {{"pid", pid},
                      {"open_files", open},
                      {"file_limit", files->soft},
                      {"children", children},
                      {"vcpus", cpus_of(tree, name).size()}};
}

void probe_environments(const Tree& tree, Json& facts) {
  std::vector<fs::path> prefixes = tree.list("/opt");
  const fs::path home = variable(std::getenv, "HOME").value_or("/root");
  for (const fs::path& conda : {fs::path("/opt/conda"), home / ".conda", home / "anaconda3",
                                home / "miniconda3", home / "miniforge3"}) {
    std::ranges::move(tree.list(conda / "envs"), std::back_inserter(prefixes));
  }
  Json& found = facts["environments"] = Json::array();
  for (const fs::path& prefix : prefixes) {
    Json environment;
    for (const fs::path& library : tree.list(prefix / "lib")) {
      if (!library.filename().string().starts_with("python")) continue;
      for (const fs::path& entry : tree.list(library / "site-packages")) {
        const std::vector<std::string> parts = split(entry.stem().string(), "-");
        if (entry.extension() != ".dist-info" || parts.size() != 2) continue;
        if (parts[0] == "torch") environment["torch"] = parts[1];
        if (parts[0] == "tensorflow" || parts[0] == "tensorflow_cpu")
          environment["tensorflow"] = parts[1];
      }
    }
    if (environment.is_null()) continue;
    environment["prefix"] = prefix.string();
    environment["conda"] = tree.has(prefix / "conda-meta");
    found.push_back(std::move(environment));
  }
}

}  // namespace dlrt::doctor
