#include "storage/scratch.h"

#include <unistd.h>

#include "dlrt/store.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/variables.h"

namespace dlrt {

std::string scratch_name() {
  return ".dlrt-scratch-" + random_token();
}

bool is_scratch(std::string_view name) {
  return name.starts_with(".dlrt-scratch-");
}

void require_rename(FileSystem& disk, const Path& directory) {
  const Path from = directory / scratch_name();
  const Path to = directory / scratch_name();
  const auto error_of = [](const auto& operation) {
    try {
      operation();
      return 0;
    } catch (const std::system_error& error) {
      return error.code().value();
    }
  };
  if (error_of([&] { disk.make_directory(from); }) != 0) return;
  const int error = error_of([&] { disk.rename(from, to); });
  error_of([&] { disk.remove(error == 0 ? to : from); });
  if (error != ENOSYS && error != EOPNOTSUPP && error != EPERM && error != EXDEV) return;
  fail<Unwritable>(
      "the file system of {} does not support renaming, which an atomic save needs. If it is a "
      "mounted bucket, save to a local directory and pass the bucket as mirror=\"s3://…\".",
      directory.string());
}

Path fast_local_directory(const Path& root) {
  if (const auto chosen = variable(std::getenv, "DLRT_LOCAL_DIR")) return *chosen;
  if (Path store = root / "opt/dlami/nvme"; access(store.c_str(), W_OK) == 0) return store;
  if (const auto cache = variable(std::getenv, "XDG_CACHE_HOME")) return *cache;
  const auto home = variable(std::getenv, "HOME");
  return home ? Path(*home) / ".cache" : std::filesystem::temp_directory_path();
}

}  // namespace dlrt
