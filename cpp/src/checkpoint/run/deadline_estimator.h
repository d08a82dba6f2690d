#pragma once

#include <chrono>
#include <mutex>
#include <optional>

namespace dlrt {

/// Warns, once, when the last save and the last upload together took longer than a notice gives.
/// Thread safe.
class DeadlineEstimator {
 public:
  using Seconds = std::chrono::duration<double>;

  /// With no `notice_seconds` it never warns.
  explicit DeadlineEstimator(std::optional<double> notice_seconds)
      : notice_seconds_(notice_seconds) {}

  void saved(Seconds time, size_t bytes) { note(save_, {time.count(), bytes}); }
  void uploaded(Seconds time, size_t bytes) { note(upload_, {time.count(), bytes}); }
  // Of the last one, or 0 if there has been none.
  double save_seconds() const;
  double upload_seconds() const;

 private:
  struct Timing {
    double seconds = 0;
    size_t bytes = 0;
  };

  void note(Timing& which, const Timing& timing);

  mutable std::mutex mutex_;
  std::optional<double> notice_seconds_;
  Timing save_;
  Timing upload_;
};

}  // namespace dlrt
