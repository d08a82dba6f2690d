#pragma once

#include <chrono>
#include <map>

#include "dlrt/meter.h"
#include "meter/lines.h"

namespace dlrt::meter {

/// What has happened since the log's last line.
class Tally {
 public:
  using Activity = RunObserver::Activity;
  using Clock = std::chrono::steady_clock;

  explicit Tally(const MeterOptions& options) : options_(options) {
    restart();
    loader_news();
  }

  /// The end of `Restoring` sets the times back to zero.
  Activity turn_to(Activity activity);
  void record(const std::string& name, double value);
  void record(const std::string& name, const at::Tensor& value);
  void add_samples(int64_t count) { samples_ = samples_.value_or(0) + count; }

  /// Forgets the means whose device has failed or no longer moves.
  void drop_stuck_means();

  double seconds() const { return std::chrono::duration<double>(Clock::now() - began_).count(); }
  /// How long the restores have taken.
  double restore_seconds() const { return restore_seconds_; }
  /// Adds the means, the times, the samples and the memory to `line`, and starts afresh.
  void move_into(Line& line);
  /// The same with only the times, for a stretch that has no step.
  void move_times_into(Line& line);

 private:
  struct Mean {
    double sum = 0;
    at::Tensor device_sum;
    int64_t count = 0;
  };

  void restart();
  LoaderStats loader_news();

  const MeterOptions& options_;
  Activity activity_ = Activity::Training;
  Clock::time_point began_;
  Clock::time_point turned_;
  std::map<Activity, double> spent_;
  double restore_seconds_ = 0;
  std::map<std::string, Mean> means_;
  std::optional<int64_t> samples_;
  LoaderStats loaded_;  ///< The loader's totals at the last line.
};

}  // namespace dlrt::meter
