#pragma once

#include "storage/s3_client.h"

namespace dlrt {

/// One version of an object on S3.
struct S3Object {
  std::string url;
  uint64_t bytes = 0;
  std::string etag;
};

/// Reads a dataset's objects. A failure that would only repeat is an `Unwritable`. Thread safe.
class S3Objects {
 public:
  /// Those under a URL that ends in a slash, ascending; unless `is_deep`, only those directly in
  /// it.
  std::vector<S3Object> list(const std::string& folder, bool is_deep,
                             const std::stop_token& stop) const;
  /// Fails for good if the object is gone, or is no longer that version.
  void read(const S3Object& object, uint64_t offset, std::span<char> into,
            const std::stop_token& stop) const;

 private:
  const std::shared_ptr<S3Client> client_ = S3Client::current();
};

}  // namespace dlrt
