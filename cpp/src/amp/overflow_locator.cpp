#include "amp/overflow_locator.h"

#include "support/report.h"

namespace dlrt {

std::string OverflowLocator::after_update(int64_t skips_in_a_row, const GradScaler& scaler) {
  using Depth = LayerWatch::Depth;
  const bool skipped = skips_in_a_row > 0;
  if (!watch_.set || !(skipped || is_open())) return "";

  std::string layer = is_open() ? watch_.take_first() : "";
  if (is_open()) --patience_;
  if (skipped && !layer.empty() && patience_ >= 0 && skips_in_a_row < max_skips &&
      scaler.options().enabled) {
    patience_ = 0;
    warn(
        "fp16 updates keep being skipped, and the first NaN or infinite value comes from {}. Pass "
        "that layer and the one after it to dlrt.keep_fp32, or use bfloat16.",
        layer);
  }

  Depth depth = Depth::Off;
  if (skips_in_a_row == max_skips - 1) {
    depth = Depth::Uncompiled;
  } else if (patience_ > 0 && skips_in_a_row < max_skips && (is_open() || scaler.get_scale() < 1)) {
    depth = Depth::On;
  }
  if (std::exchange(depth_, depth) != depth) watch_.set(depth);
  return layer;
}

}  // namespace dlrt
