#include "data/input_file.h"

#include "support/report.h"

namespace dlrt::data {
namespace {

template <class Work>
auto without_path(const Work& work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory)
      fail("there is no such file. Check the path or the link.");
    throw std::system_error(error.code());
  }
}

}  // namespace

InputFile::InputFile(const Path& path)
    : file_(without_path([&] { return LocalFile(path, LocalFile::Mode::Read); })) {
  const std::optional<FileStatus> status = file_.status();
  if (!status) fail("it is not a regular file.");
  status_ = *status;
}

void InputFile::read(uint64_t offset, std::span<char> into) const {
  if (without_path([&] { return file_.read(offset, std::as_writable_bytes(into)); }) < into.size())
    fail("it is truncated. Copy it again.");
}

Pages InputFile::map() const {
  return without_path([&] { return file_.map(size()); });
}

}  // namespace dlrt::data
