#include "tuning/out_of_memory.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "support/report.h"

namespace dlrt {
namespace {

/// The first size, such as "1.50 GiB", that the words `before` lead up to and `after` follow.
std::optional<double> size_between(const std::string& message, std::string_view before,
                                   std::string_view after) {
  constexpr std::array<std::string_view, 4> units{"bytes", "KiB", "MiB", "GiB"};
  for (size_t start = message.find(before); start != std::string::npos;
       start = message.find(before, start + 1)) {
    std::istringstream rest(message.substr(start + before.size(), 100));
    double number = 0;
    std::string tail;
    if (!(rest >> number >> std::ws) || !std::getline(rest, tail)) continue;
    for (size_t power = 0; power < units.size(); ++power) {
      if (tail.starts_with(fmt::format("{}{}", units[power], after)))
        return number * std::pow(1024, power);
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_out_of_memory(const std::string& message) {
  constexpr std::array signs{"out of memory", "can't allocate memory", "not enough memory",
                             "bad_alloc",     "_ALLOC_FAILED",         "_ALLOCATION_FAILED"};
  return std::ranges::any_of(
      signs, [&](const char* sign) { return message.find(sign) != std::string::npos; });
}

std::optional<std::string> explain_out_of_memory(const std::string& message,
                                                 const std::string& settings) {
  const auto wanted = size_between(message, "Tried to allocate ", "");
  const auto capacity = size_between(message, "total capacity of ", "");
  const auto unclaimed = size_between(message, "of which ", " is free");
  const auto allocated = size_between(message, "allocated memory ", " is allocated by PyTorch");
  const auto idle = size_between(message, "and ", " is reserved by PyTorch but unallocated");
  if (!wanted || !capacity || !unclaimed || !allocated || !idle) return std::nullopt;

  // Under set_per_process_memory_fraction, not all that is free may be had.
  const double allowed = size_between(message, ". ", " allowed;").value_or(*capacity);
  const double free = std::clamp(allowed - *allocated - *idle, 0.0, *unclaimed);
  const double foreign = *capacity - *unclaimed - *allocated - *idle;
  if (*wanted <= free + *idle) {
    std::string packed = settings;
    std::erase(packed, ' ');
    return fmt::format(
        "GPU memory is fragmented: {} was requested and {} is unused, but only in smaller blocks. "
        "{}",
        in_units(*wanted), in_units(free + *idle),
        packed.find("expandable_segments:True") == std::string::npos
            ? "Start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            : "expandable_segments is already on, so pad batches to fewer shapes, or make them a "
              "little smaller.");
  }
  const std::string lack = in_units(*wanted - free - *idle);
  // A context, cuDNN and NCCL take up to about 2 GiB.
  if (foreign > std::max(0.2 * *capacity, 2.0 * (1 << 30))) {
    return fmt::format(
        "The GPU is full, not fragmented: at least {} more is needed, and {} is used by something "
        "other than this process's tensors. Look in nvidia-smi for another job, or for other ranks "
        "on this GPU.",
        lack, in_units(foreign));
  }
  return fmt::format(
      "The GPU is full, not fragmented: at least {} more is needed, so no allocator setting will "
      "help. Lower the batch size and raise accumulate (dlrt.find_batch_size gives both), or use "
      "activation checkpointing.",
      lack);
}

}  // namespace dlrt
