#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "support/variables.h"

namespace dlrt {

struct Endpoint {
  std::string host;
  int port = 80;
  bool allow_v1 = true;  ///< Whether to read with no token when none can be had.

  bool operator==(const Endpoint&) const = default;
};

/// The metadata service to poll, or nothing if none should be contacted. It decides from the
/// argument, the environment and the host's files under `root`, and opens no connection.
std::optional<Endpoint> find_endpoint(const std::optional<std::string>& argument,
                                      const GetEnv& get_env, const std::filesystem::path& root);

}  // namespace dlrt
