#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>
#include "dlrt/store.h"

namespace dlrt {

using Path = std::filesystem::path;

/// An open regular file. Reads and writes at different offsets may run at once.
class File {
 public:
  virtual ~File() = default;

  virtual size_t size() = 0;
  /// Returns the bytes read, which are fewer than asked for only at the end of the file.
  virtual size_t read(size_t offset, std::span<std::byte> into) = 0;
  virtual void write(size_t offset, std::span<const std::byte> bytes) = 0;
  /// Sets space aside, so that a full disk shows early and writes need not extend the file.
  virtual void reserve(size_t bytes) = 0;
  virtual void truncate(size_t bytes) = 0;
  virtual void sync() = 0;
  /// Whether each byte that is read costs time on a network, which then needs many reads at once.
  virtual bool is_remote() const { return false; }
  /// Makes the reads of a remote file fail, and those under way too.
  virtual void cancel_reads() {}
};

/// `Direct` bypasses the page cache where the file system can. Every address, offset and length
/// must then be a multiple of `block_bytes`.
enum class Access { Cached, Direct };

struct DirectoryEntry {
  std::string name;
  bool is_link = false;
};

/// Every disk operation of a checkpoint, so that a test can fail, hold or forget any of them.
/// Failures are `std::system_error`s that name the path. Thread safe.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<File> create(const Path& path, Access access) = 0;  ///< Exclusively.
  virtual std::unique_ptr<File> open(const Path& path, Access access) = 0;    ///< To read.
  virtual bool exists(const Path& path) = 0;
  virtual std::optional<FileStatus> status(const Path& path) = 0;       ///< Of a regular file only.
  virtual std::vector<DirectoryEntry> list(const Path& directory) = 0;  ///< Empty if missing.
  virtual void make_directory(const Path& path) = 0;                    ///< It may exist.
  virtual void sync_directory(const Path& path) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  /// Swaps two names atomically. Returns false if the file system cannot, as NFS and Lustre cannot.
  virtual bool exchange(const Path& /*a*/, const Path& /*b*/) { return false; }
  virtual void link(const Path& from, const Path& to) = 0;  ///< Gives a file a second name.
  virtual void remove(const Path& path) = 0;  ///< A file or an empty directory. It may be missing.
};

std::shared_ptr<FileSystem> local_file_system();

/// Reads a whole file; one longer than `limit` fails with `std::errc::file_too_large`.
std::string read_text(FileSystem& disk, const Path& path, size_t limit);

/// Creates a file and syncs its content. Its name is durable once its directory is synced.
void write_text(FileSystem& disk, const Path& path, std::string_view text);

/// Throws `CheckpointError` if `path` is missing because a link on the way to it leads nowhere.
void refuse_broken_link(FileSystem& disk, const Path& path);

/// Creates a directory and its missing parents, durably.
void make_directories(FileSystem& disk, const Path& path);

/// With no trailing slash.
Path absolute_directory(const Path& path);

/// Removes a file, or a directory with all that it holds. It follows no link inside it.
void remove_tree(FileSystem& disk, const Path& path);

/// A new directory under `$TMPDIR`, which is deleted with this object.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  Path path;
};

}  // namespace dlrt
