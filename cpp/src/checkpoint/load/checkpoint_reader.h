#pragma once

#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "checkpoint/format/manifest.h"

namespace dlrt {

/// One checkpoint, as one rank reads it. Of a checkpoint that several ranks wrote, it opens only
/// the parts that are asked about. Anything here may throw `CorruptionError`.
class CheckpointReader {
 public:
  CheckpointReader(FileSystem& given, Path directory);

  using ReadBox = std::function<at::Tensor(size_t tensor, const std::vector<int64_t>& offset,
                                           const std::vector<int64_t>& shape)>;
  /// For another library's checkpoint, whose manifest lists no files. `read` gives its tensors.
  CheckpointReader(FileSystem& given, Path source, Manifest made, ReadBox read)
      : disk(given),
        path(std::move(source)),
        manifest(std::move(made)),
        read_imported(std::move(read)) {}

  /// How many wrote it.
  int ranks() const { return std::max(static_cast<int>(manifest.parts.size()), 1); }

  struct View {
    Value state;  ///< With one rank's own values in their places.
    Value own;    ///< Those values alone.
    Value random;
    Value script;  ///< The records of `ScriptStart`, which earlier releases did not write.
  };
  /// May add to the manifest's tensors.
  View view(int rank);

  /// What one rank wrote, as it wrote it.
  Manifest written_by(int rank) const;

  /// The chunks of a tensor that overlap a box. May add to the manifest's files.
  std::vector<Chunk> chunks_in(size_t tensor, c10::IntArrayRef offset, c10::IntArrayRef shape);

  FileSystem& disk;
  const Path path;
  Manifest manifest;
  const ReadBox read_imported;  ///< Null for dlrt's own.
  /// Names of damaged files, of which a reader takes only what the live tensors do not have.
  std::set<std::string> avoided;
  /// Whether several ranks would use one download of a remote file.
  bool shares_disk = false;

 private:
  struct Part {
    Manifest manifest;  ///< Its chunks refer to the main manifest's files.
    std::unordered_map<std::string, size_t> pieces;
  };

  const Part& part(size_t rank);

  std::map<size_t, Part> parts_;
};

}  // namespace dlrt
