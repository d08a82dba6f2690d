#include "meter/tensorboard_writer.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "meter/event_records.h"
#include "support/report.h"

namespace dlrt::meter {
namespace {

constexpr std::string_view event_file_prefix = "events.out.tfevents.";
constexpr std::string_view event_file_suffix = ".dlrt";

}  // namespace

void TensorBoardWriter::begin(const std::string& /*id*/, int64_t /*step*/, const History& history) {
  history_ = history;
  rewrite();
}

void TensorBoardWriter::add(const CurvePoint& point) {
  const bool goes_back = std::ranges::any_of(point.values, [&](const auto& value) {
    const auto last = last_steps_.find(value.first);
    return last != last_steps_.end() && last->second >= point.step;
  });
  if (goes_back) return rewrite();  // The log already has the point.
  write(point);
  flush();
}

void TensorBoardWriter::rewrite() {
  std::filesystem::create_directories(folder_);
  // Readers take the files in the order of their names, which the hosts' clocks must not upset.
  const int64_t now = std::time(nullptr);
  int64_t stamp = now;
  std::vector<Path> older;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(event_file_prefix) || !name.ends_with(event_file_suffix)) continue;
    if (entry.file_size() > 0) older.push_back(entry.path());
    const std::string digits = name.substr(event_file_prefix.size(), 10);
    stamp = std::max<int64_t>(stamp, std::strtoll(digits.c_str(), nullptr, 10) + 1);
  }
  stream_ = std::ofstream(
      folder_ / fmt::format("{}{:010}{}", event_file_prefix, stamp, event_file_suffix),
      std::ios::app | std::ios::binary);
  stream_ << first_event_records(static_cast<double>(now));
  flush();
  last_steps_.clear();
  history_([&](const CurvePoint& point) { write(point); });
  flush();
  for (const Path& file : older) std::filesystem::resize_file(file, 0);
}

void TensorBoardWriter::write(const CurvePoint& point) {
  for (const auto& [name, value] : point.values) last_steps_[name] = point.step;
  stream_ << event_record(point);
}

void TensorBoardWriter::flush() {
  if (!stream_.flush())
    fail("cannot write in {} ({}). Give the meter a writable directory with free space.",
         folder_.string(), std::strerror(errno));
}

}  // namespace dlrt::meter
