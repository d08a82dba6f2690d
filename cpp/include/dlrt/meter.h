#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dlrt/loader.h"
#include "dlrt/run_observer.h"

namespace dlrt {

/// The values of some of a run's curves at one step.
struct CurvePoint {
  int64_t step = 0;  ///< The number of steps completed.
  double time = 0;   ///< The Unix time at which the values were logged.
  Metrics values;    ///< By the names that docs/meter.md lists. A value that was not finite is NaN.
};

/// Copies a meter's curves to another tool. The meter makes one call at a time, and only on rank 0.
/// After a `std::runtime_error` it warns, and makes no more. A writer must not call the meter.
class CurveWriter {
 public:
  /// Reads the log, and gives each of its points to a function, in the order of their steps.
  using History = std::function<void(const std::function<void(const CurvePoint&)>&)>;
  /// How a job ended.
  enum class Ending { Finished, Preempted, Failed };

  virtual ~CurveWriter() = default;

  /// The tool's name, for a warning.
  virtual std::string name() const = 0;
  /// A job starts from `step`, or has gone back to it, so any later point is void. `id` is the same
  /// in every job that writes this log.
  virtual void begin(const std::string& id, int64_t step, const History& history) = 0;
  /// The log has gained a point. That of an evaluation may be for the last step or an earlier one.
  virtual void add(const CurvePoint& point) = 0;
  /// The job has written its last point.
  virtual void end(Ending ending) = 0;
};

/// Options of `Meter`.
struct MeterOptions {
  /// Returns the training loader's totals, for samples per second and the time waiting for data.
  std::function<LoaderStats()> loader_stats;
  /// Steps in a line of the log. By default a line covers 1% of the job's time so far, up to 10 s.
  std::optional<int64_t> every_steps;
  bool progress = true;           ///< Whether to show a progress line on stderr.
  World world = current_world();  ///< On any rank but 0, a meter does nothing.
  /// Whether to write TensorBoard's event files too, in `tensorboard/meter` beside the log.
  bool tensorboard = false;
  std::vector<std::shared_ptr<CurveWriter>> writers;  ///< Other tools that get the curves.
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
