#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.h"
#include "dlrt/value.h"
#include "support/file_system.h"

// manifest.json, which docs/format.md specifies.
namespace dlrt {

constexpr int format_version = 1;
constexpr const char* manifest_name = "manifest.json";
constexpr size_t max_manifest_bytes = size_t{128} << 20;
constexpr size_t max_dimensions = 64;

/// A checkpoint's files are not what was written. Of all failures, only this one falls back.
class Damage : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// Rethrows a failure to read as `Damage` if it means that the data is gone. Other causes, such
/// as permissions, would pass with time or a fix, and become a plain `CheckpointError`.
[[noreturn]] void throw_unreadable(const std::system_error& error);

struct FileRecord {
  std::string path;  ///< A name in the checkpoint's directory, or `blobs/<name>` in the run's.
  size_t bytes = 0;
  size_t header_bytes = 0;
  std::string header_hash;
};

/// A box of a tensor, stored row-major in one range of one file.
struct Chunk {
  size_t file = 0;
  size_t begin = 0;
  size_t bytes = 0;
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;
  std::string hash;
};

struct TensorRecord {
  std::string name;  ///< The path at which it first appears.
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape;
  std::vector<int64_t> dim_order;  ///< Outermost first, in memory; empty if row-major.
  std::string device;              ///< Its type, such as "cuda".
  std::vector<Chunk> chunks;       ///< None if it is empty.
};

/// What must stay the same for a resumed run to give the same bits.
using Environment = std::map<std::string, std::string>;

/// In a manifest's trees a tensor is `Tagged{tensor_tag, {its index in tensors}}`.
constexpr const char* tensor_tag = "tensor";

struct Manifest {
  int64_t step = 0;
  std::optional<CheckpointId> parent;
  Environment environment;
  std::vector<std::string> nonfinite;  ///< The models' tensors that hold NaN or infinity.
  std::vector<FileRecord> files;
  std::vector<TensorRecord> tensors;
  Value state;  ///< A dict of the state's objects.
  Value ranks;  ///< A list with a dict for each rank.
};

std::string encode_manifest(const Manifest& manifest);

/// Returns only a manifest whose every index, range and path is safe to use; else throws `Damage`.
Manifest decode_manifest(std::string_view text);

/// Reads and decodes the manifest in a checkpoint's directory. Errors name the file.
Manifest load_manifest(FileSystem& disk, const Path& checkpoint);

/// The bytes around a manifest's body: `envelope_start` + hash + `envelope_middle` + body + "}\n".
constexpr std::string_view envelope_start = R"({"xxh3":")";
constexpr std::string_view envelope_middle = R"(","checkpoint":)";
constexpr std::string_view envelope_end = "}\n";

/// Wraps a manifest's body in the envelope that holds its checksum.
std::string seal_manifest(std::string_view body);

}  // namespace dlrt
