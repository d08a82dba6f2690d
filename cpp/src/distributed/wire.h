#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <vector>

namespace dlrt {

using Fields = std::vector<std::string>;

/// Joins fields, which may hold any bytes, into one message.
std::string pack(const Fields& fields);
Fields unpack(std::string_view message);

template <class... Parts>
std::string packed(const Parts&... parts) {
  return pack({fmt::to_string(parts)...});
}

/// "rank 3", or "ranks 1, 4-7". The ranks are ascending.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace dlrt
