#include "streaming/disk_cache.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <thread>

#include "storage/scratch.h"
#include "support/local_file.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr const char* piece_extension = ".dlrt-piece";
constexpr const char* ledger_name = ".dlrt-ledger";
constexpr const char* arriving_name = ".dlrt-arriving";
constexpr uint64_t disk_block = 4096;
/// Bytes between two pieces that cost less to download than another request does.
constexpr uint64_t widest_gap = 16 << 10;

const std::string& boot_id() {
  static const std::string id = [] {
    std::string text = "unknown";
    std::ifstream("/proc/sys/kernel/random/boot_id") >> text;
    return text;
  }();
  return id;
}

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

/// The file that counts the bytes in use. A lock on its first byte is one on the directory, and
/// each download has another byte. Locks hold against every other thread and process.
class DiskCache::Ledger {
 public:
  explicit Ledger(const Path& directory)
      : file_(directory / ledger_name),
        descriptor_(open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR)) {
    if (descriptor_ < 0) throw_errno(file_);
  }
  Ledger(const Ledger&) = delete;
  ~Ledger() {
    struct flock all{.l_type = F_UNLCK};  // Closing is not enough, since a fork may have a copy.
    fcntl(descriptor_, F_OFD_SETLK, &all);
    close(descriptor_);
  }

  void lock(off_t byte, const std::stop_token& stop) {
    struct flock range{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    while (fcntl(descriptor_, stop.stop_possible() ? F_OFD_SETLK : F_OFD_SETLKW, &range) != 0) {
      if (const int error = errno; (error != EAGAIN && error != EINTR) || stop.stop_requested())
        throw_errno(file_, error);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  /// Nothing if it is new, or is from before a reboot.
  std::optional<uint64_t> used() const {
    std::array<char, 128> text{};
    if (pread(descriptor_, text.data(), text.size() - 1, 0) < 0) throw_errno(file_);
    if (!std::string_view(text.data()).starts_with(boot_id())) return std::nullopt;
    return std::strtoull(&text.at(boot_id().size()), nullptr, 10);
  }

  void record(uint64_t bytes) {
    const std::string text = fmt::format("{} {:20}\n", boot_id(), bytes);
    if (pwrite(descriptor_, text.data(), text.size(), 0) != std::ssize(text)) throw_errno(file_);
  }

 private:
  Path file_;
  int descriptor_;
};

uint64_t DiskCache::footprint(uint64_t bytes) {
  return round_up(bytes, disk_block);
}

DiskCache::DiskCache(const StreamOptions& options, uint64_t least_bytes)
    : directory_(std::filesystem::weakly_canonical(
          std::filesystem::absolute(options.cache_dir.value_or(default_cache_directory())))) {
  require(options.cache_bytes.value_or(INT64_MAX) >= static_cast<int64_t>(least_bytes),
          "cache_bytes is {}, but this dataset's shuffle needs at least {} ({}).",
          options.cache_bytes.value_or(0), least_bytes, in_units(static_cast<double>(least_bytes)));
  try {
    make_cache_directory(directory_);
    Ledger ledger(directory_);
    const uint64_t used = enter(ledger);
    const uint64_t half = (std::filesystem::space(directory_).available + used) / 2;
    limit_ = options.cache_bytes ? *options.cache_bytes : std::max(half, least_bytes);
    ledger.record(used > limit_ - disk_block ? evict(limit_ - disk_block) : used);
  } catch (const std::system_error& error) {
    fail("cannot use the cache: {}. Pass another cache_dir.", error.what());
  }
}

std::string DiskCache::file_of(const Extent& piece) const {
  return fmt::format("{}/{:x}-{}-{}{}", directory_.native(), piece.version, piece.offset,
                     piece.bytes, piece_extension);
}

uint64_t DiskCache::enter(Ledger& ledger) const {
  ledger.lock(0, {});
  unlink((directory_ / arriving_name).c_str());
  const std::optional<uint64_t> used = ledger.used();
  return used ? *used : evict(0);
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

Pages DiskCache::map(const Extent& piece) const {
  const int descriptor = open(file_of(piece).c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {};
  void* start =
      lseek(descriptor, 0, SEEK_END) == static_cast<off_t>(piece.bytes)
          ? mmap(nullptr, piece.bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, descriptor, 0)
          : MAP_FAILED;
  close(descriptor);
  if (start == MAP_FAILED) return {};
  madvise(start, piece.bytes, MADV_DONTFORK);  // A fork would never let it go.
  return Pages(static_cast<std::byte*>(start), {piece.bytes});
}

void DiskCache::fetch(std::vector<Extent> pieces, const Download& download,
                      const std::stop_token& stop) const {
  make_cache_directory(directory_);  // It may have been deleted.
  std::ranges::sort(pieces, {}, &Extent::offset);
  Ledger claim(directory_);
  const uint64_t byte = (pieces.at(0).version + pieces[0].offset) % (uint64_t{1} << 56) + 1;
  claim.lock(static_cast<off_t>(byte), stop);
  std::vector<Extent> missing;
  for (const Extent& piece : pieces) {
    if (utimensat(AT_FDCWD, file_of(piece).c_str(), nullptr, 0) != 0 &&
        footprint(piece.bytes) <= limit_ / 2)
      missing.push_back(piece);
  }
  for (auto next = missing.begin(); next != missing.end();) {
    const auto first = next;
    uint64_t end = first->offset;
    for (; next != missing.end() && next->offset <= end + widest_gap; ++next)
      end = std::max(end, next->offset + next->bytes);
    thread_local std::string content;  // New pages would cost more than the copy into them.
    content.resize(std::max<size_t>(content.size(), end - first->offset));
    download(first->offset, std::span(content).first(end - first->offset));
    store({first, next}, content);
  }
}

void DiskCache::store(std::span<const Extent> pieces, std::string_view content) const {
  Ledger ledger(directory_);
  uint64_t used = enter(ledger);
  const uint64_t most = limit_ - disk_block;  // The ledger takes one.
  for (const Extent& piece : pieces) {
    const uint64_t room = footprint(piece.bytes);
    // More than is needed, since each eviction lists the directory.
    if (used + room > most) used = evict(most - std::max(room, most / 16));
    ledger.record(used += room);  // First, so that a kill leaves it too high and never too low.
    const std::string_view own = content.substr(piece.offset - pieces[0].offset, piece.bytes);
    LocalFile(directory_ / arriving_name, LocalFile::Mode::Create)
        .write(0, std::as_bytes(std::span(own)));
    std::filesystem::rename(directory_ / arriving_name, file_of(piece));
  }
}

}  // namespace dlrt::data
