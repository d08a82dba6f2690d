#include "meter/lines.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace dlrt::meter {

bool is_reserved(std::string_view key) {
  constexpr std::array<std::string_view, 12> keys{"event",
                                                  "step",
                                                  "steps",
                                                  "time",
                                                  "seconds",
                                                  "samples",
                                                  "samples_per_second",
                                                  "data_wait_seconds",
                                                  "stall_seconds",
                                                  "evaluation_seconds",
                                                  "peak_host_bytes",
                                                  "peak_device_bytes"};
  return std::ranges::count(keys, key) > 0;
}

std::string encode(const Line& line) {
  return line.dump(-1, ' ', false, Line::error_handler_t::replace) + "\n";
}

void append_new(Line& line, const std::string& key, double value) {
  line.get_ref<Line::object_t&>().emplace_back(key, value);
}

std::optional<ParsedLine> decode(std::string_view text) {
  ParsedLine line = ParsedLine::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!line.is_object()) return std::nullopt;
  return std::optional<ParsedLine>(std::in_place, std::move(line));
}

std::string event_of(const ParsedLine& line) {
  const auto found = line.find("event");
  return found != line.end() && found->is_string() ? found->get<std::string>() : "";
}

int64_t as_count(double number) {
  return static_cast<int64_t>(std::clamp(number, 0.0, 1e18));
}

std::string status_after(std::string_view event) {
  if (event == "finish") return "finished";
  if (event == "error") return "failed";
  return event == "stop" || event == "notice" ? "preempted" : "unfinished";
}

double active_seconds(const ParsedLine& line) {
  return std::max(number(line, "seconds") - number(line, "evaluation_seconds"), 1e-9);
}

std::vector<Measure> measures_in(const ParsedLine& line) {
  const double steps = std::max(number(line, "steps"), 1.0);
  std::vector<Measure> measures;
  const auto add_rate = [&](const char* name, const char* key, double per) {
    if (line.contains(key)) measures.push_back({name, number(line, key) / per, per});
  };
  add_rate("samples_per_second", "samples", active_seconds(line));
  add_rate("data_wait_seconds_per_step", "data_wait_seconds", steps);
  add_rate("stall_seconds_per_step", "stall_seconds", steps);
  const char* peak = line.contains("peak_device_bytes") ? "peak_device_bytes" : "peak_host_bytes";
  if (line.contains(peak)) measures.push_back({"peak_bytes", number(line, peak), steps});
  return measures;
}

Resumption::Fate Resumption::judge(std::string_view text) {
  const std::optional<ParsedLine> line = decode(text);
  if (!line) return Fate::Discard;
  if (!last_time_) last_time_ = number(*line, "time", time_);
  const std::string event = event_of(*line);
  if (!cause_) {
    if (event == "start") cause_ = "kill";
    if (event == "stop") cause_ = "notice";
    if (event == "notice" || event == "finish" || event == "error" || event == "rollback")
      cause_ = event;
  }
  const auto from = static_cast<double>(step_);
  if (!event.empty()) {
    return event == "metrics" && number(*line, "after_step") > from ? Fate::Discard : Fate::Keep;
  }
  const double past = number(*line, "step", NAN) - from;
  if (std::isnan(past)) return Fate::Keep;
  if (past <= 0) return Fate::KeepRest;
  const double steps = std::max(number(*line, "steps"), 1.0);
  lost_steps_ += std::min(past, steps);
  lost_seconds_ += number(*line, "seconds") * std::min(past / steps, 1.0);
  return Fate::Discard;
}

Line Resumption::start() const {
  Line line{{"event", "start"}, {"after_step", step_}, {"time", time_}};
  if (!last_time_) return line;
  line["cause"] = cause_.value_or("kill");
  line["lost_steps"] = static_cast<int64_t>(std::min(lost_steps_, 1e18));
  line["lost_seconds"] = lost_seconds_;
  line["down_seconds"] = std::max(time_ - *last_time_, 0.0);
  return line;
}

}  // namespace dlrt::meter
