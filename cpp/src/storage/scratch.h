#pragma once

#include <string>
#include <string_view>

#include "support/file_system.h"

// Writing under a scratch name and then renaming is how a file appears whole or not at all.
namespace dlrt {

/// A name that nothing else has, for what may be deleted as soon as its maker is gone.
std::string scratch_name();
bool is_scratch(std::string_view name);

/// Throws `Unwritable` if the file system of `directory` cannot rename. Other failures pass.
void require_rename(FileSystem& disk, const Path& directory);

/// Where to keep copies of what is on S3: `DLRT_LOCAL_DIR`, or a DLAMI's instance store if that can
/// be written, or else the user's cache. `root` stands for "/".
Path fast_local_directory(const Path& root = "/");

}  // namespace dlrt
