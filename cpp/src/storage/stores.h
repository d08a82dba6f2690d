#pragma once

#include <functional>
#include <memory>
#include <string>

#include "dlrt/store.h"
#include "support/file_system.h"

// The stores that dlrt has. Making one touches nothing.
namespace dlrt {

inline bool is_url(const std::string& location) {
  return location.find("://") != std::string::npos;
}

/// By the URL's scheme.
std::unique_ptr<Store> store_for_url(const std::string& url);

/// `disk` is also where uploads come from and downloads go. Its listing takes in only the folders
/// that `lists_folder` accepts, since the user may keep anything else there.
std::unique_ptr<Store> directory_store(std::shared_ptr<FileSystem> disk, const Path& root,
                                       std::function<bool(const std::string&)> lists_folder);

/// A constant of this type, in a store's own file, gives that store a URL scheme.
struct BuiltInStore {
  BuiltInStore(const char* scheme, std::unique_ptr<Store> (*make)(const std::string& url)) noexcept;
};

/// The Python that runs the S3 client, unless `$DLRT_PYTHON` names one. The default is the build's.
void set_s3_python(const Path& python);

}  // namespace dlrt
