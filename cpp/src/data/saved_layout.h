#pragma once

#include "data/stream_order.h"
#include "dlrt/value.h"

// A stream's or a mixture's layout in a loader's state, and what may change of it at a resume.
namespace dlrt {

Value save_layout(const data::Layout& layout, EpochSize epoch, const Cursor& cursor);
/// Why a state whose layout is `saved`, or null, cannot go on with `layout`, if so.
std::optional<std::string> layout_mismatch(const Value* saved, const data::Layout& layout,
                                           bool is_inside_epoch);
/// `was` is where the state was saved, and `now` where the loader goes on.
std::shared_ptr<const MixtureStart> load_mixture_start(const Value* saved,
                                                       const data::Layout& layout, EpochSize epoch,
                                                       Cursor was, const Cursor& now);
/// A mixture's saved layout, such that its sources go on from `was` at another place of the loader.
Value layout_moved_to(const Value& saved, Cursor was, int64_t epoch, int64_t position);

}  // namespace dlrt
