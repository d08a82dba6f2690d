#pragma once

#include <algorithm>

#include "dlrt/value.h"
#include "meter/lines.h"

namespace dlrt::meter {

/// The time from an interruption until training is back at speed, in seconds.
struct Downtime {
  double waiting = 0;  ///< With all of it that an older log does not split.
  double startup = 0;
  double restore = 0;
  double first_step = 0;  ///< Beyond the time of a usual step.

  /// All but the first step. The last job may still have run while this one was starting.
  static Downtime before(const ParsedLine& start) {
    Downtime down{.waiting = std::max(number(start, "down_seconds"), 0.0)};
    down.restore = std::clamp(number(start, "restore_seconds"), 0.0, down.waiting);
    down.waiting -= down.restore;
    down.startup = std::clamp(number(start, "startup_seconds"), 0.0, down.waiting);
    down.waiting -= down.startup;
    return down;
  }

  void add(const Downtime& more) {
    waiting += more.waiting;
    startup += more.startup;
    restore += more.restore;
    first_step += more.first_step;
  }
  double total() const { return waiting + startup + restore + first_step; }
  Value to_value() const {
    return Value::Dict{{"waiting", waiting},
                       {"startup", startup},
                       {"restore", restore},
                       {"first_step", first_step}};
  }
};

}  // namespace dlrt::meter
