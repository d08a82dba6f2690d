#pragma once

#include <array>
#include <csignal>

namespace dlrt {

/// Those that launchers and terminals send to a whole process group, and that helpers must outlive.
inline constexpr std::array shielded_signals{SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};

}  // namespace dlrt
