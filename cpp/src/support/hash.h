#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace dlrt {

/// XXH3-128 of `bytes`, as the 32 hexadecimal digits that `xxhsum -H2` prints.
std::string hash_of(std::span<const std::byte> bytes);
inline std::string hash_of(std::string_view text) {
  return hash_of(std::as_bytes(std::span(text)));
}

/// XXH3-64.
uint64_t short_hash_of(std::span<const std::byte> bytes);
inline uint64_t short_hash_of(std::string_view text) {
  return short_hash_of(std::as_bytes(std::span(text)));
}

/// 128 random bits in hexadecimal, from no generator that training uses.
std::string random_token();
inline bool is_token(std::string_view text) {
  return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// `hash_of`, for bytes that arrive in parts.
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
