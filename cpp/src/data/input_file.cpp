#include "data/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "support/report.h"

namespace dlrt::data {

InputFile::InputFile(const std::filesystem::path& path)
    // Without O_NONBLOCK, opening a pipe that poses as a file would hang.
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0 && errno == ENOENT)
    fail("there is no such file. Check the path or the link.");
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("it is no ordinary file.");
  }
  size_ = static_cast<uint64_t>(status.st_size);
  modified_ = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

InputFile::~InputFile() {
  close(descriptor_);
}

void InputFile::read(uint64_t offset, std::span<char> into) const {
  while (!into.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset)));
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) fail("it is cut short. Copy it again.");
    offset += static_cast<size_t>(count);
    into = into.subspan(static_cast<size_t>(count));
  }
}

Pages InputFile::map() const {
  if (size_ == 0) return {};
  void* data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  // The kernel's read-ahead would fetch many windows' worth for each one that is wanted. That pays
  // only while the file can stay in memory.
  const auto memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  if (size_ > memory / 2) madvise(data, size_, MADV_RANDOM);
  return Pages(static_cast<std::byte*>(data), Unmap{size_});
}

}  // namespace dlrt::data
