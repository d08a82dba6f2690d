#include "meter/curves.h"

#include <cmath>
#include <map>

#include "meter/line_reader.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt::meter {
namespace {

/// Null if the log could not be written, which has had its warning.
std::unique_ptr<File> open_if_present(const Path& log) {
  const auto disk = local_file_system();
  std::error_code ignored;
  return std::filesystem::is_regular_file(log, ignored) ? disk->open(log, Access::Cached) : nullptr;
}

/// A log's first line never changes, and holds the time, the host and the process that began it.
std::string id_of_log(const Path& log) {
  const auto file = open_if_present(log);
  if (!file) return random_token().substr(0, 16);
  std::string head(4096, '\0');
  head.resize(file->read(0, std::as_writable_bytes(std::span(head))));
  return hash_of(head.substr(0, head.find('\n'))).substr(0, 16);
}

std::optional<CurvePoint> point_in_text(std::string_view text) {
  const auto line = decode(text);
  return line ? point_in(*line) : std::nullopt;
}

/// Metrics may be logged late, or twice if an evaluation was repeated, so they are gathered first.
void replay_log(const Path& log, const std::function<void(const CurvePoint&)>& visit) {
  const auto file = open_if_present(log);
  if (!file) return;
  const auto is_metrics = [](std::string_view text) {
    return text.find("\"metrics\"") != std::string_view::npos &&
           event_of(decode(text).value_or(ParsedLine::object())) == "metrics";
  };
  std::map<int64_t, CurvePoint> evaluations;
  for_each_line(*file, [&](std::string_view text) {
    auto point = is_metrics(text) ? point_in_text(text) : std::nullopt;
    if (!point) return;
    CurvePoint& known = evaluations[point->step];
    point->values.merge(known.values);
    known = std::move(*point);
  });
  auto next = evaluations.begin();
  for_each_line(*file, [&](std::string_view text) {
    const auto point = is_metrics(text) ? std::nullopt : point_in_text(text);
    if (!point) return;
    for (; next != evaluations.end() && next->first < point->step; ++next) visit(next->second);
    visit(*point);
  });
  for (; next != evaluations.end(); ++next) visit(next->second);
}

}  // namespace

std::optional<CurvePoint> point_in(const ParsedLine& line) {
  CurvePoint point{.time = number(line, "time")};
  const std::string event = event_of(line);
  if (event == "metrics" && line.contains("metrics") && line["metrics"].is_object()) {
    point.step = as_count(number(line, "after_step"));
    for (const auto& item : line["metrics"].items())
      point.values["evaluated/" + item.key()] = as_number(item.value(), NAN);
    return point;
  }
  if (!event.empty() || !line.contains("step")) return std::nullopt;
  point.step = as_count(number(line, "step"));
  for (const Measure& measure : measures_in(line))
    point.values[fmt::format("measured/{}", measure.name)] = measure.value;
  for (const auto& item : line.items()) {
    if (!is_reserved(item.key())) point.values[item.key()] = as_number(item.value(), NAN);
  }
  return point;
}

void CurveWriters::for_each(const std::function<void(CurveWriter&)>& work) {
  for (auto& writer : writers_) {
    try {
      if (writer) work(*writer);
    } catch (const std::runtime_error& error) {
      warn("this job no longer writes to {}, and the next will add the missing steps: {}",
           writer->name(), error.what());
      writer.reset();
    }
  }
}

void CurveWriters::begin(const Path& log, int64_t step) {
  for_each([&](CurveWriter& writer) {
    writer.begin(id_of_log(log), step, [log](const auto& visit) { replay_log(log, visit); });
  });
}

void CurveWriters::add(const Line& line) {
  if (writers_.empty()) return;
  // Through the text, so that a point is the same now as when a later job reads it from the log.
  if (const auto point = point_in_text(encode(line)))
    for_each([&](CurveWriter& writer) { writer.add(*point); });
}

void CurveWriters::end(CurveWriter::Ending ending) {
  for_each([&](CurveWriter& writer) { writer.end(ending); });
}

}  // namespace dlrt::meter
