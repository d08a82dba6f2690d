#pragma once

#include <string>
#include <vector>

#include "images/decoder.h"
#include "support/report.h"

namespace dlrt::data {

/// The images that a dataset holds and cannot use, so that none is dropped in silence.
struct LeftOut {
  std::vector<std::string> unreadable;
  std::vector<std::string> unlisted;

  void report(const std::string& dataset, bool skip_errors) const {
    if (!unreadable.empty() && !skip_errors) {
      fail(
          "{} holds {} image(s) that are not JPEG, PNG, WebP or BMP:{}\n  Convert them, or pass "
          "on_error=\"skip\" to leave them out. dlrt.DataLoader also takes any Python dataset.",
          dataset, unreadable.size(), indented(unreadable));
    }
    std::vector<std::string> all = unreadable;
    all.insert(all.end(), unlisted.begin(), unlisted.end());
    if (all.empty()) return;
    warn(
        "{} image(s) in {} are left out, because they do not have a JPEG, PNG, WebP or BMP file "
        "extension:{}",
        all.size(), dataset, indented(all));
  }
};

}  // namespace dlrt::data
