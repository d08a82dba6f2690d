#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "support/memory.h"

namespace dlrt::data {

/// A dataset's file, open for reading. Thread safe. Its errors leave the path for the caller to
/// name: they are `std::system_error`s, or `Error`s if the file is not what it should be.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  uint64_t size() const { return size_; }
  int64_t modified_nanoseconds() const { return modified_; }
  /// Fills all of `into`.
  void read(uint64_t offset, std::span<char> into) const;
  /// The whole file, for reading at random. It stays valid after this object has gone.
  Pages map() const;

 private:
  int descriptor_;
  uint64_t size_ = 0;
  int64_t modified_ = 0;
};

}  // namespace dlrt::data
