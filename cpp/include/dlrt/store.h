#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "dlrt/error.h"

namespace dlrt {

/// The size and the modification time of a file or an object.
struct FileStatus {
  size_t bytes = 0;
  int64_t modified = 0;  ///< In nanoseconds since 1970.

  bool operator==(const FileStatus&) const = default;
};

/// Paths below a store's root, such as `step-00000010.1.1/manifest.json`.
using Keys = std::vector<std::string>;
/// Objects by their keys.
using Objects = std::map<std::string, FileStatus>;

/// One object to write.
struct Upload {
  std::string key;             ///< Its path below the store's root.
  std::filesystem::path file;  ///< The local file whose bytes it gets.
  std::string text;            ///< Its bytes, if there is no file.
};

/// A store or a directory cannot be written, and trying again would not help.
class Unwritable : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// What a store may offer besides files: transfers between memory and its objects. Each
/// throws once `stop` is requested. Thread safe.
class MemoryTransfers {
 public:
  /// Gives an object's next bytes, which stay valid until the next call.
  using Source = std::function<std::span<const std::byte>()>;

  virtual ~MemoryTransfers() = default;

  /// Writes the object `key` of `bytes` in all, whole or not at all.
  virtual void put_from(const std::string& key, size_t bytes, const Source& source,
                        const std::stop_token& stop) = 0;
  /// Fills `into` from that `offset` of an object, which must have so many bytes.
  virtual void read_range(const std::string& key, size_t offset, std::span<std::byte> into,
                          const std::stop_token& stop) = 0;
};

/// A flat set of objects that holds a run's mirror: a directory, a prefix on S3, or your own.
///
/// An object must appear whole or not at all, and be durable once the call returns. A call takes
/// many keys, so that a store can work on them side by side, and throws once `stop` is requested.
/// Failures are `CheckpointError`s or `std::system_error`s. dlrt retries all but `Unwritable`.
/// Several threads call a store at once.
class Store {
 public:
  /// `given` becomes `location`.
  explicit Store(std::string given) : location(std::move(given)) {}
  virtual ~Store() = default;

  /// Every object, by its key.
  virtual Objects list(const std::stop_token& stop) = 0;
  /// Writes each of `uploads`, and replaces any object that has the same key.
  virtual void put(const std::vector<Upload>& uploads, const std::stop_token& stop) = 0;
  /// Creates an empty object at `key`. Returns false if it exists: of two jobs that try, only one
  /// may succeed.
  virtual bool create(const std::string& key, const std::stop_token& stop) = 0;
  /// Copies the object of each of `keys` to `directory/key`. Skips keys that do not exist.
  virtual void get(const Keys& keys, const std::filesystem::path& directory) = 0;
  /// Returns the bytes of the small objects at `keys`, by key. Skips keys that do not exist.
  virtual std::map<std::string, std::string> read(const Keys& keys,
                                                  const std::stop_token& stop) = 0;
  /// Deletes the objects at `keys`. Skips keys that do not exist.
  virtual void remove(const Keys& keys, const std::stop_token& stop) = 0;

  // A store may leave the rest as they are.

  /// The size of the object at `key`, if there is one.
  virtual std::optional<size_t> size_of(const std::string& key) {
    const Objects objects = list({});
    return objects.contains(key) ? std::optional(objects.at(key).bytes) : std::nullopt;
  }
  /// Null if it has none.
  virtual MemoryTransfers* memory_transfers() { return nullptr; }
  /// Called as a job starts. Throws `Unwritable` if the upload of a large file would be refused.
  virtual void check_writable(const std::stop_token& /*stop*/) {}
  /// Frees what killed uploads have left, of the keys that `is_own` accepts. None of those keys is
  /// being uploaded.
  virtual void abort_uploads(const std::function<bool(const std::string& key)>& /*is_own*/,
                             const std::stop_token& /*stop*/) {}

  /// Its path or URL, with no slash at the end.
  const std::string location;
};

/// Makes the store for a URL, which has no slash at its end. It should check the URL, and contact
/// nothing yet.
using StoreFactory = std::function<std::unique_ptr<Store>(const std::string& url)>;

/// Makes dlrt accept URLs that start with `scheme://` as a mirror, as a restore's source, and
/// in `load`. `factory` makes the store for each such URL. Thread safe.
void register_store(const std::string& scheme, StoreFactory factory);

}  // namespace dlrt
