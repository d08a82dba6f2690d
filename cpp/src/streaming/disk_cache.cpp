#include "streaming/disk_cache.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "storage/scratch.h"
#include "support/hash.h"
#include "support/local_file.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr const char* piece_extension = ".dlrt-piece";
constexpr const char* ledger_name = ".dlrt-ledger";
constexpr const char* arriving_name = ".dlrt-arriving";
constexpr uint64_t disk_block = 4096;

/// One byte of a file, locked against every other thread and process.
class ByteLock {
 public:
  ByteLock(const Path& file, off_t byte, const std::stop_token& stop)
      : descriptor_(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR)),
        range_{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1} {
    if (descriptor_ < 0) throw_errno(file);
    while (fcntl(descriptor_, stop.stop_possible() ? F_OFD_SETLK : F_OFD_SETLKW, &range_) != 0) {
      if (const int error = errno; (error != EAGAIN && error != EINTR) || stop.stop_requested()) {
        close(descriptor_);
        throw_errno(file, error);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  ByteLock(const ByteLock&) = delete;
  ~ByteLock() {
    range_.l_type = F_UNLCK;  // Closing is not enough, since a fork may have a copy.
    fcntl(descriptor_, F_OFD_SETLK, &range_);
    close(descriptor_);
  }

 private:
  int descriptor_;
  struct flock range_;
};

/// Not in a home directory that hosts share, where each would empty the other's cache.
Path default_cache_directory() {
  constexpr int lustre_magic = 0x0bd0'0bd0;
  const Path place = fast_local_directory();
  struct statfs disk{};
  if (statfs(place.c_str(), &disk) != 0) statfs(place.parent_path().c_str(), &disk);
  const bool is_shared = disk.f_type == NFS_SUPER_MAGIC || disk.f_type == lustre_magic;
  return (is_shared ? std::filesystem::temp_directory_path() : place) /
         fmt::format("dlrt-cache-{}", getuid());
}

/// What is downloaded may be private, so other users get no access.
void make_cache_directory(const Path& directory) {
  if (std::filesystem::create_directories(directory))
    std::filesystem::permissions(directory, std::filesystem::perms::owner_all);
}

}  // namespace

uint64_t DiskCache::footprint(uint64_t bytes) {
  return round_up(bytes, disk_block);
}

DiskCache::DiskCache(const CacheOptions& options, uint64_t least_bytes)
    : directory_(std::filesystem::absolute(options.directory.value_or(default_cache_directory()))) {
  require(options.bytes.value_or(INT64_MAX) >= static_cast<int64_t>(least_bytes),
          "cache_bytes is {}, but this dataset's shuffle needs at least {} ({}).",
          options.bytes.value_or(0), least_bytes, in_units(static_cast<double>(least_bytes)));
  try {
    make_cache_directory(directory_);
    with_ledger([&](uint64_t used, const auto& record) {
      const uint64_t half = (std::filesystem::space(directory_).available + used) / 2;
      limit_ = (options.bytes ? *options.bytes : std::max(half, least_bytes)) - disk_block;
      record(used > limit_ ? evict(limit_) : used);
    });
  } catch (const std::system_error& error) {
    fail("cannot use the cache: {}. Pass another cache_dir.", error.what());
  }
}

Path DiskCache::file_of(const std::string& name) const {
  return directory_ / (name + piece_extension);
}

void DiskCache::with_ledger(
    const std::function<void(uint64_t, const std::function<void(uint64_t)>&)>& change) const {
  static const std::string this_boot = [] {
    std::string id = "unknown";
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return id;
  }();
  const ByteLock lock(directory_ / ledger_name, 0, {});
  std::fstream ledger(directory_ / ledger_name);
  std::string boot;
  uint64_t used = 0;
  ledger >> boot >> used;
  unlink((directory_ / arriving_name).c_str());
  change(boot == this_boot ? used : evict(0), [&](uint64_t bytes) {
    ledger.clear();
    if (!(ledger.seekp(0) << fmt::format("{} {:20}\n", this_boot, bytes) << std::flush))
      throw_errno(directory_ / ledger_name);
  });
}

uint64_t DiskCache::evict(uint64_t most) const {
  std::vector<std::tuple<int64_t, uint64_t, Path>> pieces;
  uint64_t used = 0;
  for (const auto& entry : std::filesystem::directory_iterator(directory_)) {
    struct stat found{};
    if (entry.path().extension() != piece_extension || stat(entry.path().c_str(), &found) != 0)
      continue;
    const FileStatus status = status_of(found).value_or(FileStatus{});
    pieces.emplace_back(status.modified, footprint(status.bytes), entry.path());
    used += footprint(status.bytes);
  }
  std::ranges::sort(pieces);
  for (const auto& [modified, bytes, path] : pieces) {
    if (used <= most) break;
    std::filesystem::remove(path);
    used -= bytes;
  }
  return used;
}

std::optional<std::string> DiskCache::read(const std::string& name, uint64_t offset,
                                           uint64_t bytes) const {
  const int descriptor = open(file_of(name).c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  std::string content(bytes, '\0');
  const ssize_t count = pread(descriptor, content.data(), bytes, static_cast<off_t>(offset));
  close(descriptor);
  if (count != std::ssize(content)) return std::nullopt;
  return content;
}

void DiskCache::fetch(const std::string& name, const std::function<std::string()>& download,
                      const std::stop_token& stop) const {
  make_cache_directory(directory_);  // It may have been deleted.
  const Path file = file_of(name);
  const auto byte = static_cast<off_t>(short_hash_of(std::as_bytes(std::span(name))) >> 8) + 1;
  const ByteLock lock(directory_ / ledger_name, byte, stop);
  if (utimensat(AT_FDCWD, file.c_str(), nullptr, 0) == 0) return;
  const std::string content = download();
  const uint64_t room = footprint(content.size());
  if (room > limit_ / 2) return;
  with_ledger([&](uint64_t used, const auto& record) {
    // More than is needed, since each eviction lists the directory.
    if (used + room > limit_) used = evict(limit_ - std::max(room, limit_ / 16));
    record(used + room);  // First, so that a kill leaves the count too high and never too low.
    LocalFile(directory_ / arriving_name, LocalFile::Mode::Create)
        .write(0, std::as_bytes(std::span(content)));
    std::filesystem::rename(directory_ / arriving_name, file);
  });
}

}  // namespace dlrt::data
