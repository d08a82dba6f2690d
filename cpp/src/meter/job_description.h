#pragma once

#include "meter/lines.h"

namespace dlrt::meter {

/// Where this process runs, and its command with the secrets masked, as keys for a `start` line.
Line describe_job(int ranks);

}  // namespace dlrt::meter
