#pragma once

#include <string>

#include "support/file_system.h"

namespace dlrt {

/// The local directory of a run that the user has given only a URL for: on a DLAMI's instance store
/// if that can be written, and else in the user's cache. `root` stands for "/".
Path directory_for_url(const std::string& url, const Path& root = "/");

/// Whether that function chose it. Such a directory is only a cache of its mirror.
bool is_directory_for_url(const Path& directory);

/// The mirror of a run that was given none: below `DLRT_MIRROR`, if that is set, by the path of
/// its directory from `DLRT_JOB_DIR` or else from the working directory.
std::optional<std::string> default_mirror(const Path& directory);

}  // namespace dlrt
