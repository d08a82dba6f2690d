#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <string_view>

#include "dlrt/spot.h"

// What the metadata service's answers mean. Pure.
namespace dlrt {

using WallClock = std::chrono::system_clock;

/// Maintenance is announced days ahead, and stops a run only this close to its start.
constexpr std::chrono::minutes maintenance_lead{5};

struct Topic {
  Notice::Kind kind;
  const char* path;
};

/// The most urgent first.
inline constexpr std::array topics{
    Topic{Notice::Kind::Interruption, "/latest/meta-data/spot/instance-action"},
    Topic{Notice::Kind::Termination, "/latest/meta-data/autoscaling/target-lifecycle-state"},
    Topic{Notice::Kind::Maintenance, "/latest/meta-data/events/maintenance/scheduled"},
    Topic{Notice::Kind::Rebalance, "/latest/meta-data/events/recommendations/rebalance"},
};

/// The notice that a topic's body amounts to at `now`, if any. Throws `Error` for a body that is
/// not what the service sends.
std::optional<Notice> read_notice(Notice::Kind topic, std::string_view body,
                                  WallClock::time_point now, WallClock::duration grace);

}  // namespace dlrt
