#include "data/token_header.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr std::array<std::pair<std::string_view, c10::ScalarType>, 8> token_types{
    {{"|u1", c10::kByte},
     {"|i1", c10::kChar},
     {"<u2", c10::kUInt16},
     {"<i2", c10::kShort},
     {"<u4", c10::kUInt32},
     {"<i4", c10::kInt},
     {"<u8", c10::kUInt64},
     {"<i8", c10::kLong}}};

uint32_t little_endian(std::string_view bytes) {
  uint32_t value = 0;
  std::memcpy(&value, bytes.data(), std::min(bytes.size(), sizeof(value)));
  return value;
}

/// What follows `'key':` in a NumPy header, from its first `opener` to its first `closer`.
std::string_view npy_entry(std::string_view header, std::string_view key, char opener,
                           char closer) {
  const size_t colon = header.find(':', header.find(key));
  const size_t begin = header.find(opener, colon);
  const size_t end = begin == std::string_view::npos ? begin : header.find(closer, begin + 1);
  if (end == std::string_view::npos) fail("its NumPy header is damaged. Save it again.");
  return header.substr(begin + 1, end - begin - 1);
}

TokenHeader npy_header(std::string_view file) {
  const size_t width = file.substr(6, 1) == "\1" ? 2 : 4;
  if (file.size() < 8 + width) fail("it is truncated. Copy it again.");
  const size_t length = little_endian(file.substr(8, width));
  const std::string_view text = file.substr(8 + width, length);

  const std::string_view code = npy_entry(text, "descr", '\'', '\'');
  const c10::ScalarType dtype = dtype_of_code(code);

  uint64_t count = 1;
  int long_dimensions = 0;
  const std::string_view shape = npy_entry(text, "shape", '(', ')');
  for (const char* at = shape.begin(); at < shape.end(); ++at) {
    uint64_t size = 1;
    at = std::from_chars(at, shape.end(), size).ptr;
    if (__builtin_mul_overflow(count, size, &count)) fail("its NumPy header is damaged.");
    long_dimensions += size > 1 ? 1 : 0;
  }
  if (long_dimensions > 1 && npy_entry(text, "fortran_order", ':', ',').ends_with("True")) {
    fail("it is in Fortran order. Save np.ascontiguousarray() of it.");
  }
  return {8 + width + length, dtype, count};
}

}  // namespace

std::string_view numpy_code(c10::ScalarType dtype) {
  return std::ranges::find(token_types, dtype, [](const auto& entry) { return entry.second; })
      ->first;
}

c10::ScalarType dtype_of_code(std::string_view code) {
  const auto* type =
      std::ranges::find(token_types, code, [](const auto& entry) { return entry.first; });
  if (type == token_types.end()) {
    fail(
        "its dtype is {:.20}, but tokens must be little-endian integers. Convert it with astype().",
        code);
  }
  return type->second;
}

TokenHeader header_of(std::string_view file) {
  if (file.starts_with("\x93NUMPY")) return npy_header(file);
  if (file.starts_with("PK\3\4")) fail("it is a zip file, such as .npz or .pt. Use np.save().");
  // The shards of llm.c and its descendants: a magic number, a version and a count, in 1024 bytes.
  const uint32_t magic = file.size() >= 1024 ? little_endian(file) : 0;
  if (magic != 20240520 && magic != 20240801) return {};
  return {1024, magic == 20240520 ? c10::kUInt16 : c10::kUInt32, little_endian(file.substr(8))};
}

TokenHeader TokenHeader::completed(uint64_t size, std::optional<c10::ScalarType> given) const {
  if (dtype && given && dtype != given) {
    fail("it holds {}, but dtype={} was passed. Leave dtype out.", c10::getDtypeNames(*dtype).first,
         c10::getDtypeNames(*given).first);
  }
  if (!dtype && !given) {
    fail(
        "it is a raw file, which does not record its type. Pass the dtype that it was written "
        "in, such as uint16.");
  }
  const c10::ScalarType type = dtype.value_or(given.value_or(c10::kLong));
  const size_t item = c10::elementSize(type);
  if (bytes > size || count.value_or(0) > (size - bytes) / item)
    fail("it is truncated. Copy it again.");
  if (!count && size % item != 0) {
    fail("its {} bytes are not a whole number of {} values. Check dtype.", size,
         c10::getDtypeNames(type).first);
  }
  return {bytes, type, count.value_or(size / item)};
}

}  // namespace dlrt::data
