#pragma once

#include "dlrt/distributed.h"

namespace dlrt {

c10::intrusive_ptr<c10d::Backend> make_gloo(const detail::BackendRequest& request);

}  // namespace dlrt
