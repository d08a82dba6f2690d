#pragma once

#include "checkpoint/mirror/listing.h"

namespace dlrt {

/// The archives of `torch.compile`'s cache in a run's mirror, by name. Thread safe.
class CompileCacheStore {
 public:
  explicit CompileCacheStore(const std::string& mirror)
      : store_(open_store(mirror, local_file_system())) {}

  /// Downloads that archive below `folder`, and gives its path. Nothing if there is none.
  std::optional<Path> fetch(const std::string& name, const Path& folder) const;
  /// Makes `file` the archive of its name. Throws once `cancel` has been called.
  void put(const Path& file) const;
  void cancel() { cancel_.request_stop(); }

 private:
  const std::unique_ptr<Store> store_;
  std::stop_source cancel_;
};

}  // namespace dlrt
