#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dlrt/stateful.h"
#include "support/file_system.h"

// What the commands that look at checkpoints are made of. A location is as for `load`.
namespace dlrt {

/// A dict of "run_id", "status", "mirror" and "checkpoints", which are oldest first. With no
/// `mirror`, it looks in the one that the run last had, and only warns if it cannot.
Value list_checkpoints(const std::string& location, std::optional<std::string> mirror);

/// The runs and single checkpoints under a prefix, or up to `max_run_depth` folders below a
/// directory. Each is a dict of "path", "status", "step", "checkpoints", "bytes" and "time".
Value list_runs(const std::string& location);
constexpr int max_run_depth = 4;

/// Reads every checkpoint there, oldest first. Gives `report` each one's name, a "verdict" of
/// "good", "damaged" or "partial", and any "problem".
void verify_checkpoints(const std::string& location,
                        const std::function<void(const Value&)>& report);

/// Pins a checkpoint, or takes every pin off it, where it lies and in the run's mirror. `step`
/// picks it from a run. Returns a list of dicts, each with a "name" and a "place".
Value set_pinned(const std::string& location, std::optional<int64_t> step,
                 std::optional<std::string> mirror, bool is_pinned);

/// Writes an ordinary safetensors file, durably. The tensors must be on the CPU.
void write_safetensors(const Path& file, const NamedTensors& tensors);

// In these two, `folder` is a URL. The file keeps its name there.
bool has_object(const std::string& folder, const std::string& name);
void upload_file(const Path& file, const std::string& folder);

}  // namespace dlrt
