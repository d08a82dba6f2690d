#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string_view>

namespace dlrt::data {

/// So many of a file's first bytes hold any header.
constexpr size_t token_header_bytes = 4096;

/// What a file's own header says.
struct TokenHeader {
  size_t bytes = 0;
  std::optional<c10::ScalarType> dtype;
  std::optional<uint64_t> count;

  /// With the type and the count filled in, for a file of `size` bytes. Fails if they do not fit.
  TokenHeader completed(uint64_t size, std::optional<c10::ScalarType> given) const;
};

/// From the start of a file. A raw file's is empty.
TokenHeader header_of(std::string_view file);
/// NumPy's code for a type of tokens, such as "<u2", and back.
std::string_view numpy_code(c10::ScalarType dtype);
c10::ScalarType dtype_of_code(std::string_view code);

}  // namespace dlrt::data
