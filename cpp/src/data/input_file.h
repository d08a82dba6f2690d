#pragma once

#include "support/local_file.h"

namespace dlrt::data {

/// A dataset's file, open for reading. Thread safe. Its errors leave the path for the caller to
/// name: they are `std::system_error`s, or `Error`s if the file is not what it should be.
class InputFile {
 public:
  explicit InputFile(const Path& path);

  uint64_t size() const { return status_.bytes; }
  int64_t modified_nanoseconds() const { return status_.modified; }
  /// Fills all of `into`.
  void read(uint64_t offset, std::span<char> into) const;
  /// The whole file, for reading at random. It stays valid after this object has gone.
  Pages map() const;

 private:
  mutable LocalFile file_;
  FileStatus status_;
};

}  // namespace dlrt::data
