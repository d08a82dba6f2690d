#pragma once

#include <optional>
#include <string>

#include "support/variables.h"

namespace dlrt {

/// What a launcher says of this process, and where the ranks meet.
struct Launch {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  std::string host = "127.0.0.1";  ///< The store's.
  int port = 0;
  bool has_store = false;  ///< The launcher runs the store. Otherwise rank 0 does.

  bool operator==(const Launch&) const = default;
};

/// Nothing if no launcher started this process. Pure.
std::optional<Launch> read_launch(const GetEnv& get_env);

/// The first of a SLURM host list such as `gpu[08-11,15],login`.
std::string first_host(const std::string& list);

}  // namespace dlrt
