#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace dlrt {

/// A failure at run time. A bad option is a `std::invalid_argument` instead.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A checkpoint could not be saved or restored.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// The run has saved and must stop. Not an `Error`: return `exit_code` from `main`.
class Preempted : public std::runtime_error {
 public:
  static constexpr int exit_code = 75;  ///< EX_TEMPFAIL: try again later.
  using std::runtime_error::runtime_error;
};

/// Receives one warning or log line, without a prefix or a final newline.
using WarningHandler = std::function<void(const std::string& message)>;

/// Sends warnings to `handler` in place of stderr, and returns the handler it replaces.
/// Any thread may call the handler, one at a time.
WarningHandler set_warning_handler(WarningHandler handler);

/// The same for the lines in which rank 0 says that it has resumed, saved, stopped or finished.
WarningHandler set_log_handler(WarningHandler handler);

}  // namespace dlrt
