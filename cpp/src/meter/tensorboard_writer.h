#pragma once

#include <fstream>
#include <map>

#include "dlrt/meter.h"
#include "support/file_system.h"

namespace dlrt::meter {

/// Keeps a folder of event files in which the newest has the whole of every curve.
///
/// Each job writes a new file from the log, so nothing depends on which files have survived. It
/// empties the older ones rather than delete them: a TensorBoard that is running never gets past a
/// file that has vanished, and a mirror would bring it back.
class TensorBoardWriter final : public CurveWriter {
 public:
  explicit TensorBoardWriter(Path folder) : folder_(std::move(folder)) {}

  std::string name() const override { return "TensorBoard"; }
  void begin(const std::string& id, int64_t step, const History& history) override;
  void add(const CurvePoint& point) override;
  void end(Ending /*ending*/) override { stream_.close(); }

 private:
  void rewrite();
  void write(const CurvePoint& point);
  void flush();

  Path folder_;
  History history_;
  std::ofstream stream_;
  std::map<std::string, int64_t> last_steps_;  ///< Of each curve in the file.
};

}  // namespace dlrt::meter
