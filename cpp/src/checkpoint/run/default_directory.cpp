#include "checkpoint/run/default_directory.h"

#include <unistd.h>

#include "storage/scratch.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/variables.h"

namespace dlrt {
namespace {

std::string cache_folder_name() {
  return fmt::format("dlrt-runs-{}", getuid());
}

}  // namespace

Path directory_for_url(const std::string& url, const Path& root) {
  const std::string bare = url.substr(0, url.find_last_not_of('/') + 1);
  // The same URL on another server is another run.
  const std::string server = variable(std::getenv, "AWS_ENDPOINT_URL_S3")
                                 .value_or(variable(std::getenv, "AWS_ENDPOINT_URL").value_or(""));
  const Path below = Path(cache_folder_name()) / hash_of(server + " " + bare).substr(0, 16);
  return fast_local_directory(root) / below;
}

std::optional<std::string> default_mirror(const Path& directory) {
  auto root = variable(std::getenv, "DLRT_MIRROR");
  if (!root) return std::nullopt;
  using std::filesystem::weakly_canonical;
  const Path whole = weakly_canonical(absolute_directory(directory));
  const Path below = whole.lexically_relative(
      weakly_canonical(absolute_directory(variable(std::getenv, "DLRT_JOB_DIR").value_or("."))));
  if (below == ".") return root;
  return Path(*root) / (*below.begin() == ".." ? whole.relative_path() : below);
}

bool is_directory_for_url(const Path& directory) {
  return directory.parent_path().filename() == cache_folder_name();
}

}  // namespace dlrt
