#include "c10d/buckets.h"

#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace dlrt {
namespace {

/// Names what a reducer keeps for its subclasses. Its one public way gives the forward order.
struct ReducerInside : c10d::Reducer {
  using Reducer::params_;
  using Reducer::push_rebuilt_params;
  using Reducer::rebuilt_params_;
};

}  // namespace

void settle_buckets(c10d::Reducer& reducer) {
  if (!reducer.should_rebuild_buckets() || !(reducer.*&ReducerInside::rebuilt_params_).empty())
    return;
  for (size_t index = (reducer.*&ReducerInside::params_).size(); index-- > 0;) {
    (reducer.*&ReducerInside::push_rebuilt_params)(index);
  }
}

const std::type_info& reducer_type() {
  return typeid(c10d::Reducer);
}

}  // namespace dlrt
