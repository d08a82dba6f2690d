#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace dlrt {

/// Catches signals while it lives. Traps may overlap: a signal's old handler comes back when the
/// last trap for it goes. A forked child gets the old handlers' behaviour.
class SignalTrap {
 public:
  explicit SignalTrap(const std::vector<int>& signals);
  SignalTrap(const SignalTrap&) = delete;
  SignalTrap& operator=(const SignalTrap&) = delete;
  ~SignalTrap() { release(); }

  /// When one of the signals arrived, if one has. Thread safe, and takes no lock.
  std::optional<std::chrono::system_clock::time_point> caught() const;

  void release();

 private:
  std::vector<std::pair<int, uint32_t>> counts_;  ///< Each signal, and its count at the start.
  bool released_ = false;
};

}  // namespace dlrt
