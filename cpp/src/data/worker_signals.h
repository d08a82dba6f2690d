#pragma once

#include <sys/types.h>

#include "support/signals.h"

namespace dlrt {

/// Makes this process a worker of `parent`: it lives through `shielded_signals`, and is killed when
/// `parent` has gone. With `obey_parent`, a SIGTERM from `parent` itself still ends it.
void shield_worker(pid_t parent, bool obey_parent);

/// Whether the process exists and is no zombie.
bool is_running(pid_t process);

}  // namespace dlrt
