#include "checkpoint/mirror/ranged_files.h"

#include <algorithm>

#include "checkpoint/format/file_names.h"
#include "support/report.h"

namespace dlrt {
namespace {

[[noreturn]] void refuse_to_write() {
  throw std::system_error(EROFS, std::generic_category());
}

[[noreturn]] void fail_to_read(const Store& store, const std::string& key, const Error& error) {
  fail<CheckpointError>("cannot read {}/{}: {}\n  Nothing was changed.", store.location, key,
                        error.what());
}

std::optional<size_t> size_in(Store& store, const std::string& key) {
  try {
    return store.size_of(key);
  } catch (const Error& error) {
    fail_to_read(store, key, error);
  }
}

class RangedFile final : public File {
 public:
  RangedFile(Store& store, std::string key, size_t bytes)
      : store_(store), key_(std::move(key)), bytes_(bytes) {}

  size_t size() override { return bytes_; }
  size_t read(size_t offset, std::span<std::byte> into) override {
    const size_t count = std::min(into.size(), bytes_ - std::min(offset, bytes_));
    try {
      store_.memory_transfers()->read_range(key_, offset, into.first(count), stop_.get_token());
    } catch (const Error& error) {
      if (!stop_.stop_requested() && !size_in(store_, key_))
        throw std::system_error(ENOENT, std::generic_category(), key_);  // It was pruned.
      fail_to_read(store_, key_, error);
    }
    return count;
  }
  bool is_remote() const override { return true; }
  void cancel_reads() override { stop_.request_stop(); }

  void write(size_t /*offset*/, std::span<const std::byte> /*bytes*/) override {
    refuse_to_write();
  }
  void reserve(size_t /*bytes*/) override { refuse_to_write(); }
  void truncate(size_t /*bytes*/) override { refuse_to_write(); }
  void sync() override {}

 private:
  Store& store_;
  const std::string key_;
  const size_t bytes_;
  std::stop_source stop_;
};

class RangedFiles final : public FileSystem {
 public:
  RangedFiles(FileSystem& disk, Store& store, const CheckpointId& id, const Objects& known,
              bool covers_shared)
      : disk_(disk), store_(store), id_(id), known_(known), covers_shared_(covers_shared) {}

  std::unique_ptr<File> open(const Path& path, Access access) override {
    const std::string name = path.filename();
    if (path.extension() != ".safetensors" || (is_shared(name) && !covers_shared_) ||
        disk_.exists(path))
      return disk_.open(path, access);
    const std::string key = key_of(id_, name);
    const std::optional<size_t> bytes =
        known_.contains(key) ? known_.at(key).bytes : size_in(store_, key);
    return bytes ? std::make_unique<RangedFile>(store_, key, *bytes) : disk_.open(path, access);
  }
  bool exists(const Path& path) override { return disk_.exists(path); }
  std::optional<FileStatus> status(const Path& path) override { return disk_.status(path); }
  std::vector<DirectoryEntry> list(const Path& directory) override { return disk_.list(directory); }

  std::unique_ptr<File> create(const Path& /*path*/, Access /*access*/) override {
    refuse_to_write();
  }
  void make_directory(const Path& /*path*/) override { refuse_to_write(); }
  void sync_directory(const Path& /*path*/) override { refuse_to_write(); }
  void rename(const Path& /*from*/, const Path& /*to*/) override { refuse_to_write(); }
  void link(const Path& /*from*/, const Path& /*to*/) override { refuse_to_write(); }
  void remove(const Path& /*path*/) override { refuse_to_write(); }

 private:
  FileSystem& disk_;
  Store& store_;
  const CheckpointId id_;
  const Objects& known_;
  const bool covers_shared_;
};

}  // namespace

std::unique_ptr<FileSystem> with_ranged_files(FileSystem& disk, Store& store,
                                              const CheckpointId& id, const Objects& known,
                                              bool covers_shared) {
  return std::make_unique<RangedFiles>(disk, store, id, known, covers_shared);
}

}  // namespace dlrt
