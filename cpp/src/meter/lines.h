#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The lines of a meter's log, which docs/meter.md specifies. Pure.
namespace dlrt::meter {

/// A line to write. It keeps the order of its keys, and finds one by a linear search.
using Line = nlohmann::ordered_json;
/// A line that was read. Never copy or print one: deep nesting would overflow the stack.
using ParsedLine = nlohmann::json;

constexpr const char* discarded_name = "meter.discarded.jsonl";

/// Whether the log itself uses this key in a line of steps.
bool is_reserved(std::string_view key);

/// Adds a key that `line` does not have yet, with no search for it.
void append_new(Line& line, const std::string& key, double value);

std::string encode(const Line& line);
/// Nothing for anything but a JSON object, such as a line that a kill cut short.
std::optional<ParsedLine> decode(std::string_view text);

/// `fallback` for anything but a number, as a log holds null for NaN.
double as_number(const auto& value, double fallback) {
  return value.is_number() ? value.template get<double>() : fallback;
}
double number(const auto& line, const char* key, double fallback = 0) {
  const auto found = line.find(key);
  return found != line.end() ? as_number(*found, fallback) : fallback;
}
/// Empty for a line of steps.
std::string event_of(const ParsedLine& line);
/// A number from a line as a step or a count, whatever the line held.
int64_t as_count(double number);
/// The status of a job whose last line has this event.
std::string status_after(std::string_view event);

/// A value that the meter measures, rather than one that the program records.
struct Measure {
  const char* name;
  double value;
  double weight;  ///< In a mean over several lines.
};
/// Of a line of steps.
std::vector<Measure> measures_in(const ParsedLine& line);
/// The time that a line of steps covers, without its evaluations. Never zero.
double active_seconds(const ParsedLine& line);

/// What a job that goes on from a step makes of the log that it finds, from the last line back.
class Resumption {
 public:
  enum class Fate {
    Discard,  ///< It is damaged, or its steps will be taken again.
    Keep,
    KeepRest  ///< This and all before it, since steps only grow.
  };

  Resumption(int64_t step, double time) : step_(step), time_(time) {}

  Fate judge(std::string_view text);
  /// The job's first line.
  Line start() const;

 private:
  int64_t step_;
  double time_;
  std::optional<double> last_time_;
  std::optional<std::string> cause_;
  double lost_steps_ = 0;
  double lost_seconds_ = 0;
};

}  // namespace dlrt::meter
