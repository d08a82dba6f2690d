#pragma once

#include <typeinfo>

namespace c10d {
class Reducer;
}

namespace dlrt {

/// A reducer regroups its gradients after its first backward pass, in the order that it saw them.
/// On three ranks or more that changes the order of the sums, so the first step after a restart
/// would differ from the same step of an unbroken run. This settles the order before any pass, as
/// the reverse of the parameters' own, which keeps the sums overlapped with the backward pass.
/// It takes effect at the next `rebuild_buckets`, and sends nothing.
void settle_buckets(c10d::Reducer& reducer);

const std::type_info& reducer_type();

}  // namespace dlrt
