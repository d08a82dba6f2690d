#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dlrt {

/// The host's running network interfaces that have an address, in the order that NCCL sees them.
std::vector<std::string> running_interfaces();

/// The one that leads to `host`, unless that is a loopback address. Sends no packet there.
std::optional<std::string> interface_towards(const std::string& host);

}  // namespace dlrt
