#include <algorithm>
#include <set>

#include "storage/scratch.h"
#include "storage/stores.h"
#include "support/memory.h"
#include "support/pipeline.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr size_t copy_block_bytes = size_t{8} << 20;
constexpr size_t most_read_bytes = size_t{128} << 20;

class DirectoryStore final : public Store {
 public:
  DirectoryStore(std::shared_ptr<FileSystem> disk, Path root,
                 std::function<bool(const std::string&)> lists_folder)
      : Store(root),
        disk_(std::move(disk)),
        root_(std::move(root)),
        lists_folder_(std::move(lists_folder)) {}

  Objects list(const std::stop_token& /*stop*/) override {
    refuse_broken_link(*disk_, root_);  // Or else a missing root is a new run's.
    Objects objects;
    add_files("", objects);
    return objects;
  }

  void put(const std::vector<Upload>& uploads, const std::stop_token& stop) override {
    std::set<Path> directories;
    for (const Upload& upload : uploads) {
      const Path target = root_ / upload.key;
      const Path scratch = target.parent_path() / scratch_name();
      make_directories(*disk_, target.parent_path());
      try {
        if (upload.file.empty()) {
          write_text(*disk_, scratch, upload.text);
        } else {
          copy(upload.file, scratch, stop)->sync();
        }
        disk_->rename(scratch, target);
      } catch (const std::exception&) {
        disk_->remove(scratch);
        throw;
      }
      directories.insert({target.parent_path(), root_});
    }
    for (const Path& directory : directories) disk_->sync_directory(directory);
  }

  bool create(const std::string& key, const std::stop_token& /*stop*/) override {
    make_directories(*disk_, root_);
    try {
      disk_->create(root_ / key, Access::Cached);
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::file_exists) return false;
      throw;
    }
    disk_->sync_directory(root_);
    return true;
  }

  void get(const Keys& keys, const Path& directory) override {
    for (const std::string& key : keys) {
      if (!disk_->status(root_ / key)) continue;
      make_directories(*disk_, (directory / key).parent_path());
      copy(root_ / key, directory / key, {});
    }
  }

  std::map<std::string, std::string> read(const Keys& keys,
                                          const std::stop_token& /*stop*/) override {
    std::map<std::string, std::string> texts;
    for (const std::string& key : keys) {
      if (disk_->status(root_ / key)) texts[key] = read_text(*disk_, root_ / key, most_read_bytes);
    }
    return texts;
  }

  void remove(const Keys& keys, const std::stop_token& /*stop*/) override {
    std::set<Path> directories;
    for (const std::string& key : keys) {
      disk_->remove(root_ / key);
      directories.insert((root_ / key).parent_path());
    }
    for (const Path& directory : directories) {
      disk_->sync_directory(directory);
      if (directory != root_ && disk_->list(directory).empty()) disk_->remove(directory);
    }
  }

 private:
  void add_files(const std::string& folder, Objects& objects) const {
    for (const DirectoryEntry& entry : disk_->list(folder.empty() ? root_ : root_ / folder)) {
      const std::string key = Path(folder) / entry.name;
      if (const auto status = disk_->status(root_ / key)) {
        objects[key] = *status;
      } else if ((folder.empty() || !entry.is_link) && lists_folder_(key)) {
        add_files(key, objects);
      }
    }
  }

  /// Several blocks at once, as a network file system needs.
  std::unique_ptr<File> copy(const Path& from, const Path& to, const std::stop_token& stop) const {
    const auto source = disk_->open(from, Access::Direct);
    const size_t size = source->size();
    auto target = disk_->create(to, Access::Direct);
    if (size == 0) return target;
    const size_t block = std::min(copy_block_bytes, round_up(size, block_bytes));
    target->reserve(round_up(size, block_bytes));
    constexpr size_t window = 4;
    const Pages buffers = allocate_pages(window * block);
    const auto transfer = [&](size_t index) {
      if (stop.stop_requested()) fail<CheckpointError>("the copy was cancelled");
      const size_t bytes = std::min(block, size - index * block);
      const std::span buffer(buffers.get() + index % window * block, round_up(bytes, block_bytes));
      if (source->read(index * block, buffer) < bytes) {
        fail<CheckpointError>("{} shrank as it was being copied", from.string());
      }
      target->write(index * block, buffer);
    };
    Pipeline{.pieces = round_up(size, block) / block,
             .window = window,
             .transfer = transfer,
             .digest = [](size_t) {}}
        .run();
    target->truncate(size);
    return target;
  }

  std::shared_ptr<FileSystem> disk_;
  Path root_;
  const std::function<bool(const std::string&)> lists_folder_;
};

}  // namespace

std::unique_ptr<Store> directory_store(std::shared_ptr<FileSystem> disk, const Path& root,
                                       std::function<bool(const std::string&)> lists_folder) {
  return std::make_unique<DirectoryStore>(std::move(disk), absolute_directory(root),
                                          std::move(lists_folder));
}

}  // namespace dlrt
