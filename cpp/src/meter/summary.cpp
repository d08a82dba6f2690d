#include "meter/summary.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "meter/downtime.h"
#include "meter/job_list.h"
#include "meter/line_reader.h"
#include "meter/lines.h"
#include "support/report.h"

namespace dlrt::meter {
namespace {

/// More would not show on a screen.
constexpr size_t max_points = 300;
/// A smaller share of the time is not worth acting on.
constexpr double notable_share = 0.05;

struct Point {
  double step;
  double value;
  double weight;
};

Value or_none(double value) {
  return std::isfinite(value) ? Value(value) : Value();
}

/// `[step, value]` pairs, with neighbours averaged. A value that is not finite is None.
Value thinned(const std::vector<Point>& points) {
  const size_t stride = (points.size() + max_points - 1) / max_points;
  Value::List pairs;
  for (size_t first = 0; first < points.size(); first += stride) {
    Point sum{};
    for (const Point& point :
         std::span(points).subspan(first, std::min(stride, points.size() - first))) {
      sum = {point.step, sum.value + point.value * point.weight, sum.weight + point.weight};
    }
    pairs.emplace_back(Value::List{as_count(sum.step), or_none(sum.value / sum.weight)});
  }
  return pairs;
}

/// The same for a running figure, of which the last point must stay as it is.
Value sampled(const std::vector<Point>& points) {
  const size_t stride = (points.size() + max_points - 1) / max_points;
  std::vector<Point> kept;
  for (size_t index = (points.size() - 1) % stride; index < points.size(); index += stride)
    kept.push_back(points[index]);
  return thinned(kept);
}

struct Interruption {
  Value::Dict facts;
  Downtime down;

  Value to_value() const {
    Value::Dict all = facts;
    all.emplace_back("down_seconds", down.total());
    all.emplace_back("downtime", down.to_value());
    return all;
  }
};

struct Totals {
  double compute() const { return std::max(seconds - data_wait - stall - evaluation, 0.0); }
  /// The base of every share in a report.
  double total() const {
    return std::max(compute() + data_wait + stall + evaluation + lost + down.total(), 1e-9);
  }
  double useful_share() const { return (compute() + evaluation) / total(); }

  /// Brings the running shares up to date. Time with no step counts at the last step.
  void plot_shares() {
    const auto plot = [&](const char* name, double share) {
      std::vector<Point>& points = shares[name];
      if (!points.empty() && points.back().step == step) points.pop_back();
      points.push_back({step, share, 1});
    };
    plot("useful_share", useful_share());
    if (measured.contains("data_wait_seconds_per_step"))
      plot("data_wait_share", data_wait / total());
    if (measured.contains("stall_seconds_per_step")) plot("stall_share", stall / total());
  }

  /// Moves what a job's first step took beyond a usual one, as to compile, from compute to
  /// downtime.
  void settle_first_step(const ParsedLine& line) {
    const double first = std::exchange(first_step_seconds, 0);
    if (first <= 0 || steps == 0) return;
    const double usual = step_seconds / steps;
    const double computed =
        active_seconds(line) - number(line, "data_wait_seconds") - number(line, "stall_seconds");
    const double extra = std::max(std::min(first, computed) - usual, 0.0);
    interruptions.back().down.first_step = extra;
    down.first_step += extra;
    seconds -= extra;
    step_seconds -= extra;
  }

  void add_steps(const ParsedLine& line) {
    settle_first_step(line);
    const double count = std::max(number(line, "steps"), 1.0);
    step = number(line, "step");
    samples += number(line, "samples");
    steps += count;
    step_seconds += active_seconds(line);
    peak_host = std::max(peak_host, number(line, "peak_host_bytes"));
    peak_device = std::max(peak_device, number(line, "peak_device_bytes"));
    for (const auto& item : line.items()) {
      if (!is_reserved(item.key()))
        recorded[item.key()].push_back({step, as_number(item.value(), NAN), count});
    }
    for (const Measure& measure : measures_in(line))
      measured[measure.name].push_back({step, measure.value, measure.weight});
  }

  void add_start(const ParsedLine& line) {
    const auto cause = line.find("cause");
    first_step_seconds = 0;
    // A finished run that was given more steps was not held up meanwhile.
    if (cause == line.end() || !cause->is_string() || *cause == "finish") return;
    lost += number(line, "lost_seconds");
    first_step_seconds = number(line, "first_step_seconds");
    down.add(Downtime::before(line));
    interruptions.push_back({Value::Dict{{"step", as_count(number(line, "after_step"))},
                                         {"cause", cause->get<std::string>()},
                                         {"lost_steps", as_count(number(line, "lost_steps"))},
                                         {"lost_seconds", number(line, "lost_seconds")}},
                             Downtime::before(line)});
  }

  void add_metrics(const ParsedLine& line) {
    const auto metrics = line.find("metrics");
    if (metrics == line.end() || !metrics->is_object()) return;
    for (const auto& item : metrics->items()) {
      // An evaluation that was interrupted is done again.
      evaluated[item.key()][number(line, "after_step")] = as_number(item.value(), NAN);
    }
  }

  void add(const ParsedLine& line) {
    const std::string event = event_of(line);
    if (event.empty() && line.contains("step")) add_steps(line);
    if (event == "start") add_start(line);
    if (event == "metrics") add_metrics(line);
    if (event != "metrics") status = status_after(event);
    jobs.add(line);
    seconds += number(line, "seconds");
    data_wait += number(line, "data_wait_seconds");
    stall += number(line, "stall_seconds");
    evaluation += number(line, "evaluation_seconds");
    if (steps > 0) plot_shares();
  }

  double step = 0, steps = 0, samples = 0, peak_host = 0, peak_device = 0;
  double seconds = 0, step_seconds = 0, data_wait = 0, stall = 0, evaluation = 0, lost = 0;
  double first_step_seconds = 0;  ///< Of a job whose first line of steps is yet to come.
  Downtime down;
  std::string status;
  std::map<std::string, std::vector<Point>> recorded, measured, shares;
  std::map<std::string, std::map<double, double>> evaluated;
  std::vector<Interruption> interruptions;
  JobList jobs;
};

struct Use {
  const char* name;
  double seconds;
  const char* remedy;
};

std::vector<Use> uses_of_time(const Totals& all) {
  return {
      {"compute", all.compute(),
       "There is no other bottleneck. To speed up the step itself, try a lower precision, a "
       "fused optimizer, torch.compile or a larger batch; dlrt bench step shows what each "
       "gives on this host."},
      {"data_wait", all.data_wait,
       "Raise num_workers, use a dataset from dlrt.data, or copy the data to a local disk with "
       "dlrt stage."},
      {"stall", all.stall,
       "Save less often, save to a faster disk, or raise staging_bytes if the state does not "
       "fit in it."},
      {"evaluation", all.evaluation, "Evaluate less often, or on fewer samples."},
      {"lost", all.lost,
       "These steps had to be repeated after an interruption. Save more often, and give the "
       "CheckpointManager a watcher, so that it saves before a preemption."},
      {"down", all.down.total(),
       "This is the time from each interruption until training resumed. Restart automatically, "
       "allow more instance types, shorten the script's start, and give the run a mirror, which "
       "carries torch.compile's cache."}};
}

/// What is notable besides the compute, largest first; or else the compute.
Value findings(std::vector<Use> uses, double total) {
  const Use compute = uses.front();
  uses.erase(uses.begin());
  std::erase_if(uses, [&](const Use& use) { return use.seconds < notable_share * total; });
  std::ranges::stable_sort(uses, std::greater(), &Use::seconds);
  if (uses.empty()) uses.push_back(compute);
  Value::List list;
  for (const Use& use : uses) {
    list.emplace_back(
        Value::Dict{{"use", use.name}, {"share", use.seconds / total}, {"remedy", use.remedy}});
  }
  return list;
}

Value::Dict curves(const std::map<std::string, std::vector<Point>>& all) {
  Value::Dict result;
  for (const auto& [name, points] : all) result.emplace_back(name, thinned(points));
  return result;
}

}  // namespace
}  // namespace dlrt::meter

dlrt::Value dlrt::summarize_log(File& log) {
  using namespace meter;
  Totals all;
  for_each_line(log, [&](std::string_view text) {
    if (const auto line = decode(text)) all.add(*line);
  });
  if (all.steps == 0) fail("its log has no steps yet. Train for a while with a dlrt.Meter.");

  const std::vector<Use> uses = uses_of_time(all);
  Value::Dict seconds;
  for (const Use& use : uses) seconds.emplace_back(use.name, use.seconds);
  Value::Dict measured = curves(all.measured);
  for (const auto& [name, points] : all.shares) measured.emplace_back(name, sampled(points));
  std::map<std::string, std::vector<Point>> evaluated;
  for (const auto& [name, values] : all.evaluated) {
    for (const auto& [step, value] : values) evaluated[name].push_back({step, value, 1});
  }
  Value::List interruptions;
  for (const Interruption& each : all.interruptions) interruptions.push_back(each.to_value());
  const auto if_any = [](double value) { return value > 0 ? Value(value) : Value(); };
  return Value::Dict{{"status", all.status},
                     {"step", as_count(all.step)},
                     {"seconds", std::move(seconds)},
                     {"useful_share", all.useful_share()},
                     {"steps_per_second", all.steps / all.step_seconds},
                     {"samples_per_second", if_any(all.samples / all.step_seconds)},
                     {"peak_host_bytes", if_any(all.peak_host)},
                     {"peak_device_bytes", if_any(all.peak_device)},
                     {"jobs", all.jobs.to_value()},
                     {"downtime", all.down.to_value()},
                     {"interruptions", std::move(interruptions)},
                     {"findings", findings(uses, all.total())},
                     {"recorded", curves(all.recorded)},
                     {"evaluated", curves(evaluated)},
                     {"measured", std::move(measured)}};
}
