#include "support/local_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace dlrt {

void throw_errno(const Path& path, int error) {
  throw std::system_error(error, std::generic_category(), path.string());
}

std::optional<FileStatus> status_of(const struct stat& found) {
  if (!S_ISREG(found.st_mode)) return std::nullopt;
  return FileStatus{static_cast<size_t>(found.st_size),
                    found.st_mtim.tv_sec * 1'000'000'000 + found.st_mtim.tv_nsec};
}

LocalFile::LocalFile(Path path, Mode mode) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a pipe that poses as a file would hang.
  const int flags = mode == Mode::Read     ? O_RDONLY | O_NONBLOCK
                    : mode == Mode::Create ? O_WRONLY | O_CREAT | O_EXCL
                                           : O_RDONLY | O_DIRECTORY;
  descriptor_ =
      static_cast<int>(TEMP_FAILURE_RETRY(::open(path_.c_str(), flags | O_CLOEXEC, 0666)));
  if (descriptor_ < 0) throw_errno(path_);
}

LocalFile::~LocalFile() {
  ::close(descriptor_);
}

void LocalFile::set_access(Access access) {
  direct_ = access == Access::Direct;
  fcntl(descriptor_, F_SETFL, direct_ ? O_DIRECT : 0);
  if (!direct_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
}

std::optional<FileStatus> LocalFile::status() const {
  struct stat found{};
  if (fstat(descriptor_, &found) != 0) throw_errno(path_);
  return status_of(found);
}

size_t LocalFile::size() {
  return status().value_or(FileStatus{}).bytes;
}

Pages LocalFile::map(size_t bytes) const {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) throw_errno(path_);
  // The kernel's read-ahead would fetch many windows' worth for each one that is wanted. That pays
  // only while the file can stay in memory.
  const auto memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  if (bytes > memory / 2) madvise(data, bytes, MADV_RANDOM);
  return Pages(static_cast<std::byte*>(data), Unmap{bytes});
}

/// Pinned memory is a driver's, and may be unaligned or mapped in a way that direct I/O refuses.
/// The file then goes through the cache.
template <class Call, class Byte>
ssize_t LocalFile::transfer(Call* call, std::span<Byte> bytes, size_t offset) {
  const auto attempt = [&] {
    return TEMP_FAILURE_RETRY(
        call(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
  };
  ssize_t count = attempt();
  if (count < 0 && direct_ && (errno == EINVAL || errno == EFAULT)) {
    fcntl(descriptor_, F_SETFL, 0);
    count = attempt();
  }
  if (count < 0) throw_errno(path_);
  return count;
}

size_t LocalFile::read(size_t offset, std::span<std::byte> into) {
  size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = transfer(pread, into.subspan(done), offset + done);
    done += static_cast<size_t>(count);
    if (count == 0 || (direct_ && done % block_bytes != 0)) break;
  }
  return done;
}

void LocalFile::write(size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = transfer(pwrite, bytes, offset);
    offset += static_cast<size_t>(count);
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
}

void LocalFile::reserve(size_t bytes) {
  const auto result = TEMP_FAILURE_RETRY(fallocate(descriptor_, 0, 0, static_cast<off_t>(bytes)));
  if (result != 0 && errno != EOPNOTSUPP) throw_errno(path_);
}

void LocalFile::truncate(size_t bytes) {
  if (TEMP_FAILURE_RETRY(ftruncate(descriptor_, static_cast<off_t>(bytes))) != 0) {
    throw_errno(path_);
  }
}

void LocalFile::sync() {
  if (TEMP_FAILURE_RETRY(fsync(descriptor_)) != 0) throw_errno(path_);
}

}  // namespace dlrt
