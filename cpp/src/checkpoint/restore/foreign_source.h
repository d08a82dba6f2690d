#pragma once

#include "checkpoint/run/run_directory.h"
#include "checkpoint/run/storage_topology.h"
#include "dlrt/checkpoint.h"

namespace dlrt {

/// A restore's `source`, if another library wrote it. All ranks make it together.
class ForeignSource {
 public:
  /// A file from a URL is downloaded into `cache`, once for each disk, and stays while this lives.
  ForeignSource(std::string location, FileSystem& disk, Path cache, RankGroup& ranks,
                StorageTopology topology);
  ForeignSource(const ForeignSource&) = delete;
  ~ForeignSource();

  bool is_foreign() const { return kind_ != Kind::Dlrt; }
  /// Each rank opens it for itself.
  ImportedFile open(const RestoreOptions& options) const;

 private:
  enum class Kind { Dlrt, File, SafetensorsFolder, DcpFolder };

  Kind find_kind() const;

  const std::string location_;
  FileSystem& disk_;
  const Path cache_;
  Path path_;
  Kind kind_ = Kind::Dlrt;
  bool owns_cache_ = false;
};

}  // namespace dlrt
