#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "dlrt/loader.h"
#include "dlrt/run_observer.h"

namespace dlrt {

/// Options of `Meter`.
struct MeterOptions {
  /// Returns the training loader's totals, for samples per second and the time waiting for data.
  std::function<LoaderStats()> loader_stats;
  /// Steps in a line of the log. By default a line covers 1% of the job's time so far, up to 10 s.
  std::optional<int64_t> every_steps;
  bool progress = true;           ///< Whether to show a progress line on stderr.
  World world = current_world();  ///< On any rank but 0, a meter does nothing.
};

/// Measures where a run's time goes, into `meter.jsonl`, which docs/meter.md specifies.
///
/// Give it to the CheckpointManager, which then counts the steps; or else call `step`. It waits for
/// a device only once a line. A log that cannot be written gives a warning, and never an error.
/// Thread safe.
class Meter final : public RunObserver {
 public:
  /// The log goes in `directory`. No file is touched before the first step.
  explicit Meter(const std::filesystem::path& directory, MeterOptions options = {});
  ~Meter() override;

  /// Adds `value`, which must have one element, to the mean that the log's next line gives for
  /// `name`. Does not wait for the device.
  void record(const std::string& name, const at::Tensor& value);
  /// The same for a plain number.
  void record(const std::string& name, double value);
  /// Adds `count` samples or tokens of this rank. They are used instead of the loader's count.
  void add_samples(int64_t count);

  /// Reports that `step` steps are complete, including those before a restart. Call it only if no
  /// manager has this meter.
  void step(int64_t step);
  /// Writes the log's last line. `finished` is false if the run ended with an error.
  void close(bool finished = true);

  Activity turn_to(Activity activity) override;
  void began(int64_t step, std::optional<int64_t> max_steps) override;
  void reached(int64_t step) override;
  void saving() override;
  void recorded(int64_t step, const Metrics& metrics) override;
  void noticed() override;
  void ended(bool finished) override { close(finished); }

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dlrt
