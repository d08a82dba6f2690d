#include "dlrt/meter.h"

#include <c10/util/ScopeExit.h>

#include <mutex>

#include "meter/curves.h"
#include "meter/job_description.h"
#include "meter/log_file.h"
#include "meter/progress_line.h"
#include "meter/tally.h"
#include "meter/tensorboard_writer.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {
namespace {

double unix_time() {
  using namespace std::chrono;
  return static_cast<double>(
             duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count()) /
         1000;
}

void require_name(const std::string& name) {
  require(!meter::is_reserved(name),
          "the name \"{}\" is reserved by the meter's log. Choose another name.", name);
}

meter::CurveWriters writers_for(const Path& directory, const MeterOptions& options) {
  auto writers = options.writers;
  if (options.tensorboard) {
    // A folder of its own, since TensorBoard follows only one file in each.
    writers.push_back(
        std::make_shared<meter::TensorBoardWriter>(directory / "tensorboard" / "meter"));
  }
  return meter::CurveWriters(std::move(writers));
}

}  // namespace

class Meter::Impl {
 public:
  Impl(const Path& where, MeterOptions given)
      : options(std::move(given)),
        tally(options),
        is_closed(options.world.rank != 0),
        directory_(absolute_directory(where)),
        curves_(writers_for(directory_, options)) {}

  /// Runs `work` unless the meter is closed, as it is from the start on every rank but 0.
  void if_open(const auto& work) {
    const std::scoped_lock lock(mutex);
    if (!is_closed) work();
  }

  void begin(int64_t from, std::optional<int64_t> last) {
    const double first_step_seconds = tally.seconds();
    meter::Line job = meter::describe_job(options.world.size);
    if (!has_begun) {
      const double before_restore = first_step_seconds + tally.restore_seconds();
      job["startup_seconds"] = std::max(meter::seconds_since_launch() - before_restore, 0.0);
      job["restore_seconds"] = tally.restore_seconds();
      job["first_step_seconds"] = first_step_seconds;
    } else {  // The program has restored a checkpoint in the middle of the job.
      write_steps();
      if (from == step) return;
      write_event("rollback");
    }
    step = logged_step_ = from;
    max_steps_ = last;
    has_begun = true;
    const meter::Line start = log_.open(directory_, from, unix_time() - tally.seconds(), job);
    as_training([&] { curves_.begin(directory_ / meter_log_name, from); });
    const double lost = meter::number(start, "lost_steps");
    if (!options.progress || lost == 0) return;
    progress.show(
        fmt::format("resuming from step {}; {:.0f} step(s) and {:.1f} s of work were lost", from,
                    lost, meter::number(start, "lost_seconds")),
        unix_time());
    progress.finish();
  }

  void reach(int64_t reached) {
    if (reached < step) begin(std::max<int64_t>(reached - 1, 0), max_steps_);
    step = reached;
    const bool is_due = options.every_steps
                            ? step / *options.every_steps > logged_step_ / *options.every_steps
                            : tally.seconds() >= std::clamp(logged_seconds_ / 100, 0.05, 10.0);
    if (is_due) write_steps();
  }

  void write_steps() {
    if (step == logged_step_) return;
    meter::Line line{{"step", step}, {"steps", step - logged_step_}};
    logged_step_ = step;
    tally.move_into(line);
    const double time = unix_time();
    line["time"] = time;
    logged_seconds_ += meter::number(line, "seconds");
    write_point(line);
    if (options.progress) progress.show(meter::describe(line, max_steps_), time);
  }

  void write_event(const char* event) {
    meter::Line line{{"event", event}, {"after_step", step}, {"time", unix_time()}};
    tally.move_times_into(line);
    log_.append(line);
  }

  void write_metrics(int64_t at, const Metrics& metrics) {
    write_point(
        {{"event", "metrics"}, {"after_step", at}, {"time", unix_time()}, {"metrics", metrics}});
  }

  void end(bool finished) {
    using Ending = CurveWriter::Ending;
    write_steps();
    write_event(was_noticed ? "stop" : finished ? "finish" : "error");
    progress.finish();
    curves_.end(was_noticed ? Ending::Preempted : finished ? Ending::Finished : Ending::Failed);
  }

  const MeterOptions options;
  std::mutex mutex;
  meter::Tally tally;
  meter::ProgressLine progress;
  int64_t step = 0;
  bool has_begun = false;
  bool is_managed = false;
  bool was_noticed = false;
  bool is_closed;

 private:
  /// The manager calls the meter, but the time that another tool takes is no checkpoint stall.
  void as_training(const auto& work) {
    const Activity before = tally.turn_to(Activity::Training);
    const auto turn_back = c10::make_scope_exit([&] { tally.turn_to(before); });
    work();
  }

  void write_point(const meter::Line& line) {
    log_.append(line);
    as_training([&] { curves_.add(line); });
  }

  Path directory_;
  meter::CurveWriters curves_;
  meter::LogFile log_;
  std::optional<int64_t> max_steps_;
  int64_t logged_step_ = 0;
  double logged_seconds_ = 0;
};

Meter::Meter(const std::filesystem::path& directory, MeterOptions options) {
  require(options.every_steps.value_or(1) >= 1, "every_steps must be at least 1, not {}",
          options.every_steps.value_or(1));
  impl_ = std::make_unique<Impl>(directory, std::move(options));
}

Meter::~Meter() {
  try {
    close(std::uncaught_exceptions() == 0);
  } catch (const std::exception& error) {
    send_warning(error.what());
  }
}

void Meter::record(const std::string& name, const at::Tensor& value) {
  require_name(name);
  require(value.numel() == 1, "{} must be a scalar, but it has {} elements. Take its mean.", name,
          value.numel());
  impl_->if_open([&] { impl_->tally.record(name, value); });
}

void Meter::record(const std::string& name, double value) {
  require_name(name);
  impl_->if_open([&] { impl_->tally.record(name, value); });
}

void Meter::add_samples(int64_t count) {
  require(count >= 0, "samples must be 0 or more, not {}", count);
  impl_->if_open([&] { impl_->tally.add_samples(count); });
}

void Meter::step(int64_t step) {
  require(step >= 1, "step must be the number of steps completed, which is at least 1, not {}",
          step);
  impl_->if_open([&] {
    if (impl_->is_managed)
      fail(
          "this meter belongs to a CheckpointManager, which already counts the steps. Remove the "
          "call to meter.step().");
    if (!impl_->has_begun) impl_->begin(step - 1, std::nullopt);
    impl_->reach(step);
  });
}

void Meter::close(bool finished) {
  impl_->if_open([&] {
    impl_->is_closed = true;
    if (!impl_->has_begun) return;
    impl_->tally.drop_stuck_means();
    impl_->end(finished);
  });
}

RunObserver::Activity Meter::turn_to(Activity activity) {
  Activity before = activity;
  impl_->if_open([&] {
    // Only the restore that a job starts with counts with the time that the run was down.
    const bool is_late = activity == Activity::Restoring && impl_->has_begun;
    before = impl_->tally.turn_to(is_late ? Activity::Checkpointing : activity);
  });
  return before;
}

void Meter::began(int64_t step, std::optional<int64_t> max_steps) {
  impl_->if_open([&] {
    impl_->is_managed = true;
    impl_->begin(step, max_steps);
  });
}

void Meter::reached(int64_t step) {
  impl_->if_open([&] { impl_->reach(step); });
}

void Meter::saving() {
  impl_->if_open([&] { impl_->write_steps(); });
}

void Meter::recorded(int64_t step, const Metrics& metrics) {
  impl_->if_open([&] { impl_->write_metrics(step, metrics); });
}

void Meter::noticed() {
  impl_->if_open([&] {
    if (std::exchange(impl_->was_noticed, true)) return;
    impl_->write_steps();
    impl_->write_event("notice");
  });
}

}  // namespace dlrt
