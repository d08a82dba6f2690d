#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace dlrt {

/// XXH3-128 of `bytes`, as the 32 hexadecimal digits that `xxhsum -H2` prints.
std::string hash_of(std::span<const std::byte> bytes);

/// The same hash, of bytes that arrive in parts.
class Hasher {
 public:
  Hasher();
  ~Hasher();

  void add(std::span<const std::byte> bytes);
  /// The hash of everything added, after which the hasher starts afresh.
  std::string finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dlrt
