#pragma once

#include <c10/util/intrusive_ptr.h>

#include "dlrt/mixed_precision.h"

namespace c10d {
class ProcessGroup;
}

namespace dlrt {

/// They do not keep the group alive.
Collectives collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
/// Of a process group that torch has registered.
Collectives collectives_of(const std::string& name);

}  // namespace dlrt
