#include "checkpoint/mirror/compile_cache.h"

#include "checkpoint/format/file_names.h"

namespace dlrt {

std::optional<Path> CompileCacheStore::fetch(const std::string& name, const Path& folder) const {
  const Path key = Path(compile_cache_name) / name;
  store_->get({key}, folder);
  return std::filesystem::exists(folder / key) ? std::optional(folder / key) : std::nullopt;
}

void CompileCacheStore::put(const Path& file) const {
  store_->put({{.key = compile_cache_name / file.filename(), .file = file}}, cancel_.get_token());
}

}  // namespace dlrt
