#include "meter/tally.h"

#include <sys/resource.h>

#include <cmath>

#include "support/device.h"

namespace dlrt::meter {
namespace {

double to_microseconds(double seconds) {
  return std::round(seconds * 1e6) / 1e6;
}

}  // namespace

void Tally::restart() {
  began_ = turned_ = Clock::now();
  spent_.clear();
}

Tally::Activity Tally::turn_to(Activity activity) {
  const Clock::time_point now = Clock::now();
  spent_[activity_] += std::chrono::duration<double>(now - std::exchange(turned_, now)).count();
  if (activity_ == Activity::Restoring) {
    restore_seconds_ += spent_[activity_];
    restart();
  }
  return std::exchange(activity_, activity);
}

void Tally::record(const std::string& name, double value) {
  Mean& mean = means_[name];
  mean.sum += value;
  ++mean.count;
}

void Tally::record(const std::string& name, const at::Tensor& value) {
  if (value.is_cpu()) {
    record(name, value.item<double>());
    return;
  }
  require_no_capture("Meter.record()");
  Mean& mean = means_[name];
  const at::Tensor own = value.detach().squeeze();
  mean.device_sum = mean.device_sum.defined() ? mean.device_sum.add(own)
                                              : own.to(c10::kFloat, false, /*copy=*/true);
  ++mean.count;
}

void Tally::drop_stuck_means() {
  const auto is_on_device = [](const auto& each) { return each.second.device_sum.defined(); };
  if (std::ranges::any_of(means_, is_on_device) && !devices_respond())
    std::erase_if(means_, is_on_device);
}

LoaderStats Tally::loader_news() {
  if (!options_.loader_stats) return {};
  const LoaderStats now = options_.loader_stats();
  const LoaderStats before = std::exchange(loaded_, now);
  if (now.samples < before.samples) return now;  // The program has reset them.
  return {.samples = now.samples - before.samples,
          .wait_seconds = std::max(now.wait_seconds - before.wait_seconds, 0.0)};
}

void Tally::move_into(Line& line) {
  // Reading a mean waits for the steps that the device has yet to finish, which is no stall.
  const Activity interrupted = turn_to(Activity::Training);
  for (const auto& [name, mean] : std::exchange(means_, {})) {
    const double sum = mean.sum + (mean.device_sum.defined() ? mean.device_sum.item<double>() : 0);
    append_new(line, name, sum / mean.count);
  }
  turn_to(interrupted);

  const LoaderStats news = loader_news();
  if (samples_ || options_.loader_stats) {
    const int64_t samples =
        std::exchange(samples_, {}).value_or(news.samples) * options_.world.size;
    line["samples"] = samples;
    line["samples_per_second"] =
        to_microseconds(samples / (seconds() - spent_[Activity::Evaluating]));
  }
  if (options_.loader_stats) line["data_wait_seconds"] = to_microseconds(news.wait_seconds);
  move_times_into(line);

  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  line["peak_host_bytes"] = int64_t{usage.ru_maxrss} * 1024;
  if (const auto peak = peak_device_bytes()) line["peak_device_bytes"] = *peak;
}

void Tally::move_times_into(Line& line) {
  turn_to(activity_);
  line["seconds"] = to_microseconds(std::chrono::duration<double>(turned_ - began_).count());
  line["stall_seconds"] = to_microseconds(spent_[Activity::Checkpointing]);
  line["evaluation_seconds"] = to_microseconds(spent_[Activity::Evaluating]);
  began_ = turned_;
  spent_.clear();
}

}  // namespace dlrt::meter
