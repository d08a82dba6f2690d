#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/format/checkpoint_id.h"
#include "dlrt/retention.h"

// The names in a run's directory and in its mirror, which docs/format.md specifies.
namespace dlrt {

/// A family of names: `prefix`, then a checkpoint's name, a generation or an id, then `suffix`.
struct Pattern {
  std::string_view prefix;
  std::string_view suffix;

  std::string of(const CheckpointId& id) const { return around(id.name()); }
  std::string of(int64_t generation) const { return around(std::to_string(generation)); }

  std::optional<CheckpointId> id_in(std::string_view name) const;
  /// 0 if the name is not of this family.
  int64_t generation_in(std::string_view name) const;

  std::string around(std::string_view text) const;
  std::string_view middle(std::string_view name) const;  ///< Empty if it is not of this family.
};

constexpr Pattern claim_file{".generation-", ""};
constexpr Pattern run_id_file{".run-", ""};
/// Around the hash of a mirror's location: that mirror has been claimed for this directory.
constexpr Pattern mirror_file{".mirror-", ""};

constexpr Pattern metrics_file{"", ".metrics.json"};
constexpr Pattern note_file{"", ".resume.json"};
// These four say all by being there.
constexpr Pattern pinned_file{"", ".pinned"};
constexpr Pattern unpinned_file{"", ".unpinned"};
constexpr Pattern abandoned_file{"", ".abandoned"};
constexpr Pattern evaluated_file{"", ".evaluated"};
/// The files that lie beside a checkpoint, and go with it.
inline constexpr std::array sidecar_files{metrics_file,  note_file,      pinned_file,
                                          unpinned_file, abandoned_file, evaluated_file};
std::optional<CheckpointId> owner_of_sidecar(std::string_view name);

constexpr const char* status_name = "status.json";
/// In a checkpoint's directory: this disk need not have all of its files, and a mirror has.
constexpr const char* partial_name = ".partial";
/// Beside a checkpoint's files in a mirror: dlrt put them there, even if no manifest says so.
constexpr const char* uploaded_name = ".uploaded";
constexpr const char* blobs_name = "blobs";
/// The folder of a mirror that has the other files of the run's directory.
constexpr const char* user_files_name = "dlrt-files";
/// The folder of a mirror that has what `torch.compile` has built for the run.
constexpr const char* compile_cache_name = "dlrt-compile-cache";

/// The name for `file` when some of its object's tensors are in other files.
std::string incomplete_name_for(std::string_view file);
/// A name that no other file of any run has, for the unchanged tensors of `file`.
std::string shared_name_for(std::string_view file);
/// Whether several checkpoints may list the file. A mirror has it once, in `blobs/`.
bool is_shared(std::string_view file);

constexpr size_t max_metrics_bytes = size_t{16} << 20;
std::string encode_metrics(const Metrics& metrics);
Metrics decode_metrics(std::string_view text);

}  // namespace dlrt
