#pragma once

#include "dlrt/meter.h"
#include "meter/lines.h"
#include "support/file_system.h"

namespace dlrt::meter {

/// The curves' values in a line of steps or of metrics. Nothing for any other line.
std::optional<CurvePoint> point_in(const ParsedLine& line);

/// Copies a log's curves to other tools. A writer that fails is dropped, with a warning.
class CurveWriters {
 public:
  explicit CurveWriters(std::vector<std::shared_ptr<CurveWriter>> writers)
      : writers_(std::move(writers)) {}

  /// The log at `log` has just been cut back to `step`.
  void begin(const Path& log, int64_t step);
  void add(const Line& line);
  void end(CurveWriter::Ending ending);

 private:
  void for_each(const std::function<void(CurveWriter&)>& work);

  std::vector<std::shared_ptr<CurveWriter>> writers_;
};

}  // namespace dlrt::meter
