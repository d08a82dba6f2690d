#include "dlrt/tokens.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "data/input_file.h"
#include "support/report.h"
#include "support/vectorize.h"

namespace dlrt::data {
namespace {

template <class Token>
void widen_as(const std::byte* __restrict from, int64_t count, int64_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) {
    Token token;
    std::memcpy(&token, from + i * sizeof(Token), sizeof(Token));
    to[i] = static_cast<int64_t>(token);  // NOLINT(bugprone-signed-char-misuse)
  }
}

DLRT_VECTORIZED void widen(c10::ScalarType dtype, const std::byte* from, int64_t count,
                           int64_t* to) {
  if (dtype == c10::kByte) widen_as<uint8_t>(from, count, to);
  if (dtype == c10::kChar) widen_as<int8_t>(from, count, to);
  if (dtype == c10::kUInt16) widen_as<uint16_t>(from, count, to);
  if (dtype == c10::kShort) widen_as<int16_t>(from, count, to);
  if (dtype == c10::kUInt32) widen_as<uint32_t>(from, count, to);
  if (dtype == c10::kInt) widen_as<int32_t>(from, count, to);
  if (dtype == c10::kUInt64 || dtype == c10::kLong) widen_as<int64_t>(from, count, to);
}

/// What a file's own header says.
struct TokenHeader {
  size_t bytes = 0;
  std::optional<c10::ScalarType> dtype;
  std::optional<uint64_t> count;
};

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

  constexpr std::array<std::pair<std::string_view, c10::ScalarType>, 8> types{
      {{"|u1", c10::kByte},
       {"|i1", c10::kChar},
       {"<u2", c10::kUInt16},
       {"<i2", c10::kShort},
       {"<u4", c10::kUInt32},
       {"<i4", c10::kInt},
       {"<u8", c10::kUInt64},
       {"<i8", c10::kLong}}};
  const std::string_view code = npy_entry(text, "descr", '\'', '\'');
  const auto* type = std::ranges::find(types, code, [](const auto& entry) { return entry.first; });
  if (type == types.end()) {
    fail(
        "its dtype is {:.20}, but tokens must be little-endian integers. Convert it with astype().",
        code);
  }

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
  return {8 + width + length, type->second, count};
}

TokenHeader header_of(std::string_view file) {
  if (file.starts_with("\x93NUMPY")) return npy_header(file);
  if (file.starts_with("PK\3\4")) fail("it is a zip file, such as .npz or .pt. Use np.save().");
  // The shards of llm.c and its descendants: a magic number, a version and a count, in 1024 bytes.
  const uint32_t magic = file.size() >= 1024 ? little_endian(file) : 0;
  if (magic != 20240520 && magic != 20240801) return {};
  return {1024, magic == 20240520 ? c10::kUInt16 : c10::kUInt32, little_endian(file.substr(8))};
}

}  // namespace

struct Tokens::File {
  File(const std::filesystem::path& path, std::optional<c10::ScalarType> given)
      : mapping(InputFile(path).map()) {
    const size_t size = mapping.get_deleter().bytes;
    const TokenHeader header = header_of({reinterpret_cast<const char*>(mapping.get()), size});
    if (header.dtype && given && header.dtype != given) {
      fail("it holds {}, but dtype={} was passed. Leave dtype out.",
           c10::getDtypeNames(*header.dtype).first, c10::getDtypeNames(*given).first);
    }
    if (!header.dtype && !given) {
      fail(
          "it is a raw file, which does not record its type. Pass the dtype that it was written "
          "in, such as uint16.");
    }
    dtype = header.dtype.value_or(given.value_or(c10::kLong));
    const size_t item = c10::elementSize(dtype);
    count = header.count.value_or(size / item);
    if (header.bytes > size || count > (size - header.bytes) / item) {
      fail("it is truncated. Copy it again.");
    }
    if (!header.count && size % item != 0) {
      fail("its {} bytes are not a whole number of {} values. Check dtype.", size,
           c10::getDtypeNames(dtype).first);
    }
    tokens = mapping.get() + header.bytes;
  }

  Pages mapping;
  const std::byte* tokens = nullptr;
  uint64_t count = 0;
  c10::ScalarType dtype = c10::kLong;
};

Tokens::Tokens(const std::vector<std::filesystem::path>& paths, int64_t length,
               std::optional<c10::ScalarType> dtype)
    : length_(length) {
  require(!paths.empty(), "Tokens needs at least one file");
  require(length >= 1, "length must be at least 1, not {}", length);
  require(c10::isIntegralType(dtype.value_or(c10::kLong), /*includeBool=*/false),
          "dtype must be an integer type, such as uint16");
  int64_t windows = 0;
  for (const std::filesystem::path& path : paths) {
    try {
      const auto count = static_cast<int64_t>(files_.emplace_back(path, dtype).count);
      ends_.push_back(windows += std::max<int64_t>(count - 1, 0) / length);
    } catch (const std::runtime_error& error) {
      fail("cannot read tokens from {}: {}", path.string(), error.what());
    }
  }
  require(windows > 0,
          "no file has more than {} tokens, which is what one sample needs. Pass a smaller length.",
          length);
}

Tokens::~Tokens() = default;

std::vector<Field> Tokens::fields() const {
  return {{c10::kLong, {length_}}, {c10::kLong, {length_}}};
}

void Tokens::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  const auto locate = [&](const Sample& sample) {
    const auto index = std::ranges::upper_bound(ends_, sample.index) - ends_.begin();
    const File& file = files_[index];
    const int64_t window = sample.index - (index == 0 ? 0 : ends_[index - 1]);
    return std::pair(file.tokens + window * length_ * c10::elementSize(file.dtype), file.dtype);
  };
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i + 2 < samples.size()) {
      const std::byte* coming = locate(samples[i + 2]).first;
      for (int64_t at = 0; at < std::min<int64_t>(2 * length_, 1024); at += 64) {
        __builtin_prefetch(coming + at);
      }
    }
    const auto [tokens, dtype] = locate(samples[i]);
    for (const size_t shift : {0, 1}) {
      widen(dtype, tokens + shift * c10::elementSize(dtype), length_,
            reinterpret_cast<int64_t*>(buffers[shift]) + i * length_);
    }
  }
}

}  // namespace dlrt::data
