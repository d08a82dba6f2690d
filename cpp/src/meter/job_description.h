#pragma once

#include "meter/lines.h"

namespace dlrt::meter {

/// Where this process runs, and its command with the secrets masked, as keys for a `start` line.
Line describe_job(int ranks);

/// Since `DLRT_LAUNCH_TIME`, which `dlrt run` and the worker set, or else since this process began.
double seconds_since_launch();

}  // namespace dlrt::meter
