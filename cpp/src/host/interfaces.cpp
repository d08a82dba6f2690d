#include "host/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

namespace dlrt {
namespace {

std::string address_text(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, sizeof(sockaddr_storage), text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  return text.data();
}

/// Each address of each running interface, beside that interface's name.
std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_RUNNING) == 0) continue;
    if (each->ifa_addr->sa_family == AF_INET || each->ifa_addr->sa_family == AF_INET6) {
      found.emplace_back(each->ifa_name, address_text(each->ifa_addr));
    }
  }
  return found;
}

}  // namespace

std::vector<std::string> running_interfaces() {
  std::vector<std::string> names;
  for (const auto& [name, address] : interface_addresses()) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

std::optional<std::string> interface_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* target = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &target) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(target, freeaddrinfo);
  // Connecting a datagram socket only looks up the route.
  const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  const bool routed = connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
                      getsockname(probe, source, &size) == 0;
  close(probe);
  for (const auto& [name, address] : interface_addresses()) {
    if (routed && name != "lo" && address == address_text(source)) return name;
  }
  return std::nullopt;
}

}  // namespace dlrt
