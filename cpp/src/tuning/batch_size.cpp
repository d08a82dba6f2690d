#include "tuning/batch_size.h"

#include <algorithm>

#include "support/report.h"

namespace dlrt {

int64_t largest_batch(const BatchRequest& request, const std::function<bool(int64_t)>& fits) {
  constexpr int64_t most = int64_t{1} << 30;
  require(request.limit >= 1 && request.limit <= most, "limit must be from 1 to {}, not {}", most,
          request.limit);
  int64_t limit = request.limit;
  if (const auto& global = request.global_batch_size) {
    require(*global >= 1 && *global % request.ranks == 0,
            "global_batch_size must be a positive multiple of the number of ranks ({}), not {}",
            request.ranks, *global);
    limit = std::min(limit, *global / request.ranks);
  }

  int64_t good = 0;
  int64_t bad = limit + 1;
  while (good + 1 < bad) {
    const bool has_failed = bad <= limit;
    const int64_t size =
        has_failed ? (good + bad) / 2 : std::min(std::max<int64_t>(2, 2 * good), limit);
    (fits(size) ? good : bad) = size;
  }
  return good;
}

std::pair<int64_t, int64_t> plan_batch(const BatchRequest& request, int64_t largest) {
  if (largest < 1) {
    fail(
        "even a batch of one runs out of memory. Use a lower precision, activation checkpointing, "
        "FSDP or a device with more memory.");
  }
  if (!request.global_batch_size) return {largest, 1};
  const int64_t share = *request.global_batch_size / request.ranks;
  int64_t size = largest;
  while (share % size != 0) --size;
  return {size, share / size};
}

}  // namespace dlrt
