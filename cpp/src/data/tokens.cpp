#include "dlrt/tokens.h"

#include <algorithm>
#include <cstring>

#include "data/input_file.h"
#include "data/token_header.h"
#include "streaming/downloader.h"
#include "streaming/remote_samples.h"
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

/// From the index; or for shards that it lacks, from their own first bytes.
std::vector<TokenHeader> remote_headers(const std::vector<RemoteShard>& shards) {
  std::vector<std::string> starts(shards.size());
  Downloader downloader;
  std::vector<std::shared_future<void>> downloads;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (shards[i].description.contains("tokens")) continue;
    const S3Object& object = shards[i].object;
    const auto read = [&, i] {
      starts[i] = downloader.read(object, 0, std::min(object.bytes, token_header_bytes));
    };
    downloads.push_back(downloader.start(read, /*is_urgent=*/true));
  }
  for (const auto& each : downloads) Downloader::wait(each);

  std::vector<TokenHeader> headers(shards.size());
  for (size_t i = 0; i < shards.size(); ++i) {
    try {
      if (!shards[i].description.contains("tokens")) {
        headers[i] = header_of(starts[i]);
      } else if (const auto& known = shards[i].description["tokens"]; known.contains("dtype")) {
        headers[i] = {known.at("offset"), dtype_of_code(known["dtype"].get<std::string>()),
                      known.at("count").get<uint64_t>()};
      }
    } catch (const Error& error) {
      fail("cannot read tokens from {}: {}", shards[i].object.url, error.what());
    }
  }
  return headers;
}

std::optional<uint64_t> indexed_hash(const RemoteShard& shard) {
  const auto hash = "/tokens/hash"_json_pointer;
  if (!shard.description.contains(hash)) return std::nullopt;
  return shard.description[hash].get<uint64_t>();
}

void number_documents(const int64_t* tokens, int64_t length, int64_t end_token, int64_t* positions,
                      int64_t* documents) {
  for (int64_t i = 0, position = 0, document = 0; i < length; ++i) {
    positions[i] = position;
    documents[i] = document;
    position = tokens[i] == end_token ? 0 : position + 1;
    document += tokens[i] == end_token ? 1 : 0;
  }
}

}  // namespace

struct Tokens::File {
  std::string location;
  Pages mapping;  ///< Of a local file.
  size_t offset = 0;
  c10::ScalarType dtype = c10::kLong;
};

Tokens::Tokens(const std::vector<std::filesystem::path>& paths, int64_t length,
               std::optional<c10::ScalarType> dtype, const TokenOptions& options)
    : length_(length), end_token_(options.end_token) {
  require(!paths.empty(), "Tokens needs at least one file");
  require(length >= 1, "length must be at least 1, not {}", length);
  require(c10::isIntegralType(dtype.value_or(c10::kLong), /*includeBool=*/false),
          "dtype must be an integer type, such as uint16");
  const bool is_remote = are_remote(paths);
  const auto shards = is_remote ? find_shards(paths, {"*.bin", "*.npy"}, options.stream.index)
                                : std::vector<RemoteShard>();
  const auto headers = is_remote ? remote_headers(shards) : std::vector<TokenHeader>();
  std::vector<SampleRange> ranges;
  int64_t windows = 0;
  for (size_t i = 0; i < (is_remote ? shards.size() : paths.size()); ++i) {
    File& file = files_.emplace_back(File{is_remote ? shards[i].object.url : paths[i].string()});
    TokenHeader header;
    try {
      if (!is_remote) file.mapping = InputFile(paths[i]).map();
      const std::string_view local(reinterpret_cast<const char*>(file.mapping.get()),
                                   is_remote ? 0 : file.mapping.get_deleter().bytes);
      header = is_remote ? headers[i].completed(shards[i].object.bytes, dtype)
                         : header_of(local).completed(local.size(), dtype);
    } catch (const std::runtime_error& error) {
      fail("cannot read tokens from {}: {}", file.location, error.what());
    }
    file.offset = header.bytes;
    file.dtype = header.dtype.value_or(c10::kLong);
    const int64_t count =
        std::max<int64_t>(static_cast<int64_t>(header.count.value_or(0)) - 1, 0) / length;
    ends_.push_back(windows += count);
    const uint64_t item = c10::elementSize(file.dtype);
    const int64_t end = end_token_.value_or(0);
    require(end >= 0 && (item == sizeof(end) || end >> (8 * item) == 0),
            "end_token is {}, which the tokens of {} cannot be. Check its dtype and tokenizer.",
            end, file.location);
    if (!is_remote) continue;
    ranges.push_back({.object = shards[i].object,
                      .count = count,
                      .offset = header.bytes,
                      .step = length * item,
                      .bytes = (length + 1) * item,
                      .header_hash = indexed_hash(shards[i])});
  }
  require(windows > 0,
          "no file has more than {} tokens, which is what one sample needs. Pass a smaller length.",
          length);
  if (is_remote) stream_from(std::make_shared<RemoteSamples>(std::move(ranges), options.stream));
}

Tokens::~Tokens() = default;

std::vector<Field> Tokens::fields() const {
  return std::vector<Field>(end_token_ ? 4 : 2, {c10::kLong, {length_}});
}

void Tokens::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  gather(samples);
  std::string downloaded;
  const auto locate = [&](size_t i) -> std::pair<const std::byte*, c10::ScalarType> {
    const auto index = std::ranges::upper_bound(ends_, samples[i].index) - ends_.begin();
    const File& file = files_[index];
    if (remote() != nullptr) {
      remote()->read(samples[i].index, downloaded);
      return {reinterpret_cast<const std::byte*>(downloaded.data()), file.dtype};
    }
    const int64_t window = samples[i].index - (index == 0 ? 0 : ends_[index - 1]);
    return {file.mapping.get() + file.offset + window * length_ * c10::elementSize(file.dtype),
            file.dtype};
  };
  for (size_t i = 0; i < samples.size(); ++i) {
    if (remote() == nullptr && i + 2 < samples.size()) {
      const std::byte* coming = locate(i + 2).first;
      for (int64_t at = 0; at < std::min<int64_t>(2 * length_, 1024); at += 64) {
        __builtin_prefetch(coming + at);
      }
    }
    const auto row = [&](size_t field) {
      return reinterpret_cast<int64_t*>(buffers[field]) + i * length_;
    };
    const auto [tokens, dtype] = locate(i);
    for (const size_t shift : {0, 1})
      widen(dtype, tokens + shift * c10::elementSize(dtype), length_, row(shift));
    if (end_token_) number_documents(row(0), length_, *end_token_, row(2), row(3));
  }
}

std::vector<std::string> Tokens::locations() const {
  std::vector<std::string> all(files_.size());
  std::ranges::transform(files_, all.begin(), &File::location);
  return all;
}

}  // namespace dlrt::data
