#pragma once

#include <fstream>

#include "meter/lines.h"
#include "support/file_system.h"

namespace dlrt::meter {

/// A job's end of a run's log. After a failure it warns once, and writes nothing more.
class LogFile {
 public:
  /// Sets aside the steps after `step`, and returns the line that says what that cost.
  /// The work is bounded by those steps, and not by the length of the log. That line also gets
  /// the keys of `job`.
  Line open(const Path& directory, int64_t step, double time, const Line& job);
  void append(const Line& line);

 private:
  void give_up(const std::string& why);

  Path path_;
  std::ofstream stream_;
  size_t bytes_ = 0;  ///< The log's length, as this job left it.
};

}  // namespace dlrt::meter
