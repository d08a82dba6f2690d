#pragma once

#include <optional>
#include <vector>

#include "dlrt/value.h"
#include "meter/lines.h"

namespace dlrt::meter {

/// The jobs that wrote a log, gathered from its lines in order. Pure.
class JobList {
 public:
  void add(const ParsedLine& line);
  /// The `jobs` of `dlrt report --json`. What the log does not record is None.
  Value to_value() const;

 private:
  struct LoggedJob {
    Value::Dict description;
    double started = 0;
    double ended = 0;
    double first_step = 0;
    double last_step = 0;
    std::string status = "unfinished";
  };

  void start(const ParsedLine& line);

  std::vector<LoggedJob> jobs_;
};

}  // namespace dlrt::meter
