#pragma once

#include <sys/stat.h>

#include <cerrno>

#include "support/file_system.h"
#include "support/memory.h"

namespace dlrt {

[[noreturn]] void throw_errno(const Path& path, int error = errno);

/// A file of the real disk, for checkpoints and for datasets. Failures are `std::system_error`s
/// that name the path.
class LocalFile final : public File {
 public:
  enum class Mode { Read, Create, Directory };

  LocalFile(Path path, Mode mode);
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override;

  /// A file system without direct I/O refuses the flag, and the file stays cached.
  void set_access(Access access);
  /// Empty for a directory, a pipe or a device.
  std::optional<FileStatus> status() const;
  /// The first `bytes`, for reading at random. They stay valid after this object has gone.
  Pages map(size_t bytes) const;

  size_t size() override;
  size_t read(size_t offset, std::span<std::byte> into) override;
  void write(size_t offset, std::span<const std::byte> bytes) override;
  void reserve(size_t bytes) override;
  void truncate(size_t bytes) override;
  void sync() override;

 private:
  template <class Call, class Byte>
  ssize_t transfer(Call* call, std::span<Byte> bytes, size_t offset);

  Path path_;
  int descriptor_;
  bool direct_ = false;
};

/// Empty unless it describes a regular file.
std::optional<FileStatus> status_of(const struct stat& found);

}  // namespace dlrt
