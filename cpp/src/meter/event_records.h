#pragma once

#include <string>

#include "dlrt/meter.h"

// The bytes of a TensorBoard event file: `Event` protocol buffers in TFRecord frames. Pure.
namespace dlrt::meter {

/// What a file begins with. It tells a reader to forget all that it has read from earlier files.
std::string first_event_records(double time);

/// One event, with a scalar for each of the point's values.
std::string event_record(const CurvePoint& point);

}  // namespace dlrt::meter
