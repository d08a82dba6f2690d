#include "meter/log_file.h"

#include <algorithm>
#include <cstring>

#include "meter/line_reader.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt::meter {
namespace {

/// A log up to this long is copied to a new file at each start, so that a job that has been
/// replaced writes to the old one. A longer one is cut in place, and that job has to notice.
constexpr size_t max_copied_log_bytes = size_t{32} << 20;

/// What stays of a log: its first bytes as they are, and then some of the later lines.
struct KeptLog {
  size_t head_bytes = 0;
  std::string tail;
};

KeptLog set_aside(File& log, Resumption& resumption, const Path& discarded_path) {
  using Fate = Resumption::Fate;
  KeptLog kept;
  std::vector<std::string> later;
  std::vector<ByteRange> discarded;
  for_each_line_backward(log, [&](std::string_view text, ByteRange line) {
    const Fate fate = resumption.judge(text);
    if (fate != Fate::Discard) {
      later.emplace_back(text);
    } else if (!discarded.empty() && discarded.back().begin == line.end + 1) {
      discarded.back().begin = line.begin;
    } else {
      discarded.push_back(line);
    }
    if (fate == Fate::KeepRest) kept.head_bytes = line.begin;
    return fate != Fate::KeepRest;
  });
  std::ranges::reverse(later);
  for (const std::string& line : later) kept.tail.append(line).push_back('\n');
  if (discarded.empty()) return kept;

  std::ranges::reverse(discarded);
  std::ofstream aside(discarded_path, std::ios::app);
  for (const ByteRange& lines : discarded) {
    for_each_block(log, lines, [&](std::string_view block) { aside << block; });
    aside << '\n';
  }
  return kept;
}

}  // namespace

Line LogFile::open(const Path& directory, int64_t step, double time, const Line& job) {
  path_ = directory / meter_log_name;
  stream_ = {};
  try {
    const auto local = local_file_system();
    FileSystem& disk = *local;
    make_directories(disk, directory);
    Resumption resumption(step, time);
    const auto log = disk.exists(path_) ? disk.open(path_, Access::Cached) : nullptr;
    KeptLog kept = log ? set_aside(*log, resumption, directory / discarded_name) : KeptLog();
    Line start = resumption.start();
    start.update(job);
    kept.tail += encode(start);
    bytes_ = kept.head_bytes + kept.tail.size();

    if (kept.head_bytes > max_copied_log_bytes) {
      std::filesystem::resize_file(path_, kept.head_bytes);
      stream_.open(path_, std::ios::app);
      stream_ << kept.tail << std::flush;
    } else {
      std::string text;
      if (log) for_each_block(*log, {0, kept.head_bytes}, [&](auto block) { text += block; });
      const Path scratch = directory / ".meter.tmp";
      disk.remove(scratch);
      write_text(disk, scratch, text.append(kept.tail));
      disk.rename(scratch, path_);
      stream_.open(path_, std::ios::app);
    }
    if (!stream_) give_up(std::strerror(errno));
    return start;
  } catch (const std::system_error& error) {
    give_up(error.what());
    return Line::object();
  }
}

void LogFile::append(const Line& line) {
  if (!stream_.is_open()) return;
  std::error_code ignored;
  if (bytes_ > max_copied_log_bytes && std::filesystem::file_size(path_, ignored) != bytes_) {
    stream_.close();
    warn("another job or program has changed {}, so this job continues without a log.",
         path_.string());
    return;
  }
  const std::string text = encode(line);
  bytes_ += text.size();
  if (!(stream_ << text << std::flush)) give_up(std::strerror(errno));
}

void LogFile::give_up(const std::string& why) {
  stream_.close();
  warn(
      "cannot write {} ({}), so this job continues without a log. Give the meter a writable "
      "directory with free space.",
      path_.string(), why);
}

}  // namespace dlrt::meter
