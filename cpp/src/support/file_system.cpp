#include "support/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "support/local_file.h"
#include "support/report.h"

namespace dlrt {
namespace {

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<File> create(const Path& path, Access access) override {
    auto file = std::make_unique<LocalFile>(path, LocalFile::Mode::Create);
    file->set_access(access);
    return file;
  }

  std::unique_ptr<File> open(const Path& path, Access access) override {
    auto file = std::make_unique<LocalFile>(path, LocalFile::Mode::Read);
    if (!file->status()) throw_errno(path, ENOENT);
    file->set_access(access);
    return file;
  }

  bool exists(const Path& path) override { return std::filesystem::exists(path); }

  std::optional<FileStatus> status(const Path& path) override {
    struct stat found{};
    if (stat(path.c_str(), &found) != 0 && errno != ENOENT && errno != ENOTDIR && errno != ELOOP)
      throw_errno(path);
    return status_of(found);
  }

  std::vector<DirectoryEntry> list(const Path& directory) override {
    std::error_code error;
    const std::filesystem::directory_iterator found(directory, error);
    if (error && error != std::errc::no_such_file_or_directory) {
      throw_errno(directory, error.value());
    }
    std::vector<DirectoryEntry> entries;
    for (const auto& entry : found) {
      entries.push_back({entry.path().filename().string(), entry.is_symlink(error)});
    }
    return entries;
  }

  void make_directory(const Path& path) override {
    if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) throw_errno(path);
  }

  void sync_directory(const Path& path) override {
    LocalFile(path, LocalFile::Mode::Directory).sync();
  }

  void rename(const Path& from, const Path& to) override {
    if (std::rename(from.c_str(), to.c_str()) != 0) throw_errno(to);
  }

  bool exchange(const Path& a, const Path& b) override {
    if (renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0) return true;
    if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) throw_errno(b);
    return false;
  }

  void link(const Path& from, const Path& to) override {
    if (linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      throw_errno(from);
    }
  }

  void remove(const Path& path) override {
    if (std::remove(path.c_str()) != 0 && errno != ENOENT) throw_errno(path);
  }
};

}  // namespace

std::shared_ptr<FileSystem> local_file_system() {
  return std::make_shared<LocalFileSystem>();
}

std::string read_text(FileSystem& disk, const Path& path, size_t limit) {
  const auto file = disk.open(path, Access::Cached);
  const size_t size = file->size();
  if (size > limit) throw_errno(path, EFBIG);
  std::string text(size, '\0');
  text.resize(file->read(0, std::as_writable_bytes(std::span(text))));
  return text;
}

void write_text(FileSystem& disk, const Path& path, std::string_view text) {
  const auto file = disk.create(path, Access::Cached);
  file->write(0, std::as_bytes(std::span(text)));
  file->sync();
}

void refuse_broken_link(FileSystem& disk, const Path& path) {
  for (Path each = path; each.has_relative_path() && !disk.exists(each);
       each = each.parent_path()) {
    const std::vector<DirectoryEntry> beside = disk.list(each.parent_path());
    const auto entry = std::ranges::find(beside, each.filename().string(), &DirectoryEntry::name);
    if (entry != beside.end() && entry->is_link && !disk.exists(each)) {
      fail<CheckpointError>(
          "{} is a broken symbolic link. Create its target, or mount its file system.",
          each.string());
    }
  }
}

void make_directories(FileSystem& disk, const Path& path) {
  if (disk.exists(path)) return;
  make_directories(disk, path.parent_path());
  disk.make_directory(path);
  refuse_broken_link(disk, path);
  disk.sync_directory(path.parent_path());
}

Path absolute_directory(const Path& path) {
  require(!path.empty(), "the checkpoint directory must not be an empty path");
  Path absolute = std::filesystem::absolute(path);
  while (!absolute.has_filename() && absolute.has_relative_path()) {
    absolute = absolute.parent_path();
  }
  return absolute;
}

void remove_tree(FileSystem& disk, const Path& path) {
  if (!disk.status(path)) {
    for (const DirectoryEntry& entry : disk.list(path)) {
      entry.is_link ? disk.remove(path / entry.name) : remove_tree(disk, path / entry.name);
    }
  }
  disk.remove(path);
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name =
      std::filesystem::absolute(std::filesystem::temp_directory_path()) / "dlrt-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw_errno(name);
  path = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  try {
    // Not std::filesystem::remove_all: torch 2.11's libtorch.so exports one that crashes.
    remove_tree(*local_file_system(), path);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is only left behind.
  }
}

}  // namespace dlrt
