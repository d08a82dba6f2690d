#include "spot/notices.h"

#include <ctime>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/report.h"

namespace dlrt {
namespace {

using Kind = Notice::Kind;

std::optional<WallClock::time_point> read_time(const nlohmann::json& object, const char* key,
                                               const char* format) {
  const auto entry = object.find(key);
  if (entry == object.end() || !entry->is_string()) return std::nullopt;
  std::string text = *entry;
  if (text.find(' ') == 1) text.insert(text.begin(), '0');  // A one-digit day.
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  std::tm fields{};
  stream >> std::get_time(&fields, format);
  // The clock counts nanoseconds in 64 bits, which reach the year 2262.
  if (stream.fail() || fields.tm_year < 70 || fields.tm_year > 350) return std::nullopt;
  return WallClock::from_time_t(timegm(&fields));
}

Notice read_interruption(const nlohmann::json& body, WallClock::time_point now) {
  // An unreadable time is no reason to miss the notice.
  const auto lead = std::chrono::minutes(body.at("action") == "hibernate" ? 0 : 2);
  return {Kind::Interruption, read_time(body, "time", "%Y-%m-%dT%H:%M:%S").value_or(now + lead)};
}

std::optional<Notice> read_maintenance(const nlohmann::json& body, WallClock::time_point now) {
  constexpr const char* format = "%d %b %Y %H:%M:%S";
  std::optional<Notice> earliest;
  for (const nlohmann::json& event : body.get_ref<const nlohmann::json::array_t&>()) {
    const std::string state = event.value("State", "active");
    if (state == "completed" || state == "canceled") continue;
    const auto start = read_time(event, "NotBefore", format);
    if (!start) fail("an event has no readable NotBefore");
    if (*start > now + maintenance_lead) continue;
    if (read_time(event, "NotAfter", format).value_or(now) < now) continue;
    if (!earliest || start < earliest->deadline) earliest = Notice{Kind::Maintenance, start};
  }
  return earliest;
}

}  // namespace

const char* name_of(Notice::Kind kind) {
  constexpr std::array names{"interruption", "rebalance", "maintenance",
                             "termination",  "signal",    "manual"};
  return names.at(static_cast<size_t>(kind));
}

std::optional<Notice> read_notice(Notice::Kind topic, std::string_view body,
                                  WallClock::time_point now, WallClock::duration grace) {
  body = body.substr(0, body.find_last_not_of(" \r\n") + 1);
  if (topic == Kind::Termination) {
    // An instance that returns to a warm pool is stopped too.
    const bool ends = body == "Terminated" || body == "Warmed:Terminated" ||
                      body == "Warmed:Stopped" || body == "Warmed:Hibernated";
    return ends ? std::optional(Notice{topic, now + grace}) : std::nullopt;
  }
  if (body.empty()) return std::nullopt;
  try {
    const auto parsed = nlohmann::json::parse(body);
    if (topic == Kind::Interruption) return read_interruption(parsed, now);
    if (topic == Kind::Maintenance) return read_maintenance(parsed, now);
    if (!parsed.contains("noticeTime")) fail("it has no noticeTime");
    return Notice{Kind::Rebalance, std::nullopt};
  } catch (const nlohmann::json::exception& error) {
    fail("{:.200}", error.what());
  }
}

}  // namespace dlrt
