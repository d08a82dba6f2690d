#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/share.h"

// What each rank tells rank 0 once its part is durable, and the manifest that comes of it. Pure.
namespace dlrt {

/// `part` is the rank's own manifest, and `text` is that as it was written.
std::string write_report(const Share& share, const Manifest& part, const std::string& text);

struct Merged {
  Manifest manifest;
  /// A rank whose plain values or shapes are not rank 0's. The manifest is then of no use.
  std::optional<int> dissenter;
  std::vector<std::string> drifts;  ///< Replicated tensors that were seen to differ.
};

/// `share` is rank 0's, and `reports` are by rank.
Merged merge_reports(const Share& share, const std::vector<std::string>& reports);

/// Where two ranks' common manifests differ, one line a place.
std::vector<std::string> disagreements(const Manifest& a, const Manifest& b);

}  // namespace dlrt
