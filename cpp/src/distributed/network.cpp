#include "distributed/network.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "support/report.h"

namespace dlrt {
namespace {

/// Ranks that differ in one of these plan a collective differently, and hang or corrupt it.
constexpr std::array matching_settings{
    "NCCL_ALGO",          "NCCL_PROTO",         "NCCL_NET",          "NCCL_IB_DISABLE",
    "NCCL_BUFFSIZE",      "NCCL_NTHREADS",      "NCCL_NVLS_ENABLE",  "NCCL_COLLNET_ENABLE",
    "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_SOCKET_FAMILY"};
constexpr std::array other_settings{"NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_NET_PLUGIN"};

std::optional<std::string> setting_of(const NcclSettings& settings, const char* name) {
  const auto found = settings.find(name);
  return found == settings.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> comma_separated(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

std::optional<std::string> first_match(const std::vector<std::string>& interfaces,
                                       std::string pattern) {
  const bool excludes = pattern.starts_with('^');
  if (excludes) pattern.erase(0, 1);
  const bool exact = pattern.starts_with('=');
  if (exact) pattern.erase(0, 1);
  const std::vector<std::string> names = comma_separated(pattern);
  for (const std::string& interface : interfaces) {
    const bool listed = names.empty() || std::ranges::any_of(names, [&](const std::string& name) {
                          return exact ? interface == name : interface.starts_with(name);
                        });
    if (listed != excludes) return interface;
  }
  return std::nullopt;
}

constexpr const char* within_a_host = "lo,docker,virbr,br-,veth,cni";

bool stays_within_host(const std::string& interface) {
  return first_match({interface}, within_a_host).has_value();
}

std::optional<std::string> outward_interface(const std::vector<std::string>& interfaces,
                                             const std::optional<std::string>& towards_store) {
  return towards_store ? towards_store : first_match(interfaces, std::string("^") + within_a_host);
}

}  // namespace

NcclSettings read_nccl_settings(const GetEnv& get_env, const std::filesystem::path& root) {
  NcclSettings settings;
  const auto from_environment = [&](const char* name) {
    if (const auto value = variable(get_env, name)) settings[name] = *value;
  };
  std::ranges::for_each(matching_settings, from_environment);
  std::ranges::for_each(other_settings, from_environment);
  const std::string own_file =
      variable(get_env, "NCCL_CONF_FILE")
          .value_or(variable(get_env, "HOME").value_or("") + "/.nccl.conf");
  for (const auto& path : {std::filesystem::path(own_file), root / "etc/nccl.conf"}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.ends_with('\r')) line.pop_back();  // NCCL drops this one, and no other white space.
      const size_t equals = line.find('=');
      if (line.starts_with("NCCL_") && equals != std::string::npos) {
        settings.emplace(line.substr(0, equals), line.substr(equals + 1));
      }
    }
  }
  return settings;
}

std::optional<std::string> nccl_interface(const std::vector<std::string>& interfaces,
                                          const std::optional<std::string>& setting) {
  if (setting) return first_match(interfaces, *setting);
  for (const char* pattern : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
    if (auto found = first_match(interfaces, pattern)) return found;
  }
  return std::nullopt;
}

NetworkPlan plan_nccl(const NcclSettings& settings, const std::vector<std::string>& interfaces,
                      const std::optional<std::string>& towards_store) {
  NetworkPlan plan;
  for (const char* name : matching_settings) {
    if (const auto value = setting_of(settings, name)) plan.must_match[name] = *value;
  }
  if (!settings.contains("NCCL_DEBUG")) plan.to_set["NCCL_DEBUG"] = "WARN";

  const auto setting = setting_of(settings, "NCCL_SOCKET_IFNAME");
  const auto picked = nccl_interface(interfaces, setting);
  const auto outward = outward_interface(interfaces, towards_store);
  const std::string remedy = outward ? fmt::format("Unset it, or set it to {}.", *outward)
                                     : "This host seems to have no external network interface.";
  if (!picked) {
    plan.fault = fmt::format("NCCL_SOCKET_IFNAME={} matches none of the interfaces ({}). {}",
                             setting.value_or(""), fmt::join(interfaces, ", "), remedy);
  } else if (picked == outward || !stays_within_host(*picked)) {
    return plan;
  } else if (!setting && outward) {
    plan.to_set_across_nodes["NCCL_SOCKET_IFNAME"] = "=" + *outward;
  } else {
    plan.fault_across_nodes = fmt::format(
        "with NCCL_SOCKET_IFNAME{}, NCCL would use {}, which other nodes cannot reach. {}",
        setting ? "=" + *setting : " unset", *picked, remedy);
  }
  return plan;
}

NetworkPlan plan_gloo(const std::optional<std::string>& setting,
                      const std::vector<std::string>& interfaces,
                      const std::optional<std::string>& towards_store) {
  NetworkPlan plan;
  const auto outward = outward_interface(interfaces, towards_store);
  // Left alone, Gloo listens at the host name's address, which is often a loopback one.
  if (!setting && outward) plan.to_set_across_nodes["GLOO_SOCKET_IFNAME"] = *outward;
  for (const std::string& name : comma_separated(setting.value_or(""))) {
    if (std::ranges::count(interfaces, name) == 0) {
      plan.fault =
          fmt::format("GLOO_SOCKET_IFNAME names {}, but this host's interfaces are {}. Unset it.",
                      name, fmt::join(interfaces, ", "));
    } else if (name == "lo") {
      plan.fault_across_nodes =
          "GLOO_SOCKET_IFNAME names lo, which other nodes cannot reach. Unset it.";
    }
  }
  return plan;
}

int efa_count(const std::filesystem::path& root) {
  int count = 0;
  std::error_code none;
  for (const auto& device :
       std::filesystem::directory_iterator(root / "sys/class/infiniband", none)) {
    if (std::filesystem::read_symlink(device.path() / "device/driver", none).filename() == "efa")
      ++count;
  }
  return count;
}

std::optional<std::string> efa_unused(const NcclSettings& settings,
                                      const std::filesystem::path& root,
                                      const std::function<bool(const std::string&)>& can_load) {
  if (efa_count(root) == 0) return std::nullopt;
  const auto net = setting_of(settings, "NCCL_NET");
  if (net == "Socket" || net == "socket") return "NCCL_NET is Socket. Unset it.";
  if (net) return std::nullopt;  // NCCL then fails rather than fall back.
  const auto plugin = setting_of(settings, "NCCL_NET_PLUGIN");
  if (plugin == "none") return "NCCL_NET_PLUGIN is none. Unset it.";
  if (std::error_code none; !std::filesystem::exists(root / "dev/infiniband", none)) {
    return "/dev/infiniband is missing. Pass it to the container.";
  }
  for (const std::string& name : comma_separated(plugin.value_or("libnccl-net.so"))) {
    if (can_load(name) || can_load("libnccl-net-" + name + ".so")) return std::nullopt;
  }
  return fmt::format(
      "its plugin ({}) cannot be loaded. Install aws-ofi-nccl, and put its library directory and "
      "Libfabric's in LD_LIBRARY_PATH.",
      plugin.value_or("libnccl-net.so"));
}

}  // namespace dlrt
