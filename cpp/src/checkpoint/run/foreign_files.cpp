#include "checkpoint/run/foreign_files.h"

#include <algorithm>
#include <array>
#include <deque>

namespace dlrt {
namespace {

constexpr size_t most_files_looked_at = 2000;

bool is_foreign_checkpoint(FileSystem& disk, const Path& file) {
  if (has_checkpoint_extension(file)) return true;
  // Under any other name, torch.save's file is a zip whose first member is its pickle.
  std::string head(320, '\0');
  disk.open(file, Access::Cached)->read(0, std::as_writable_bytes(std::span(head)));
  return head.starts_with("PK\3\4") && head.find("/data.pkl") != std::string::npos;
}

}  // namespace

bool has_checkpoint_extension(const Path& file) {
  return std::ranges::count(std::array{".pt", ".pth", ".ckpt", ".safetensors", ".distcp"},
                            file.extension()) > 0;
}

std::optional<Path> find_foreign_checkpoint(FileSystem& disk, const Path& directory) {
  std::deque<Path> queue{directory};
  for (size_t seen = 0; !queue.empty() && seen < most_files_looked_at; ++seen, queue.pop_front()) {
    Path path = queue.front();
    try {
      if (disk.status(path)) {
        if (is_foreign_checkpoint(disk, path)) return path;
      } else if (path == directory || path.parent_path() == directory) {
        for (const DirectoryEntry& entry : disk.list(path)) {
          if (!entry.name.starts_with('.')) queue.push_back(path / entry.name);
        }
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): not a file of this user.
    }
  }
  return std::nullopt;
}

}  // namespace dlrt
