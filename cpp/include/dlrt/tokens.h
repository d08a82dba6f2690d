#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "dlrt/source.h"

namespace dlrt::data {

/// Options of `Tokens`.
struct TokenOptions {
  /// The token that ends each document. With it, a sample has two more fields: each input's
  /// position in its document, and the number of its document. Both count from the start of the
  /// window.
  std::optional<int64_t> end_token;
  StreamOptions stream;  ///< For files on S3.
};

/// Files of tokens, memory-mapped or streamed, cut into windows. A sample is `length` tokens and
/// the same moved on by one, both as int64. Windows lie end to end, and none crosses from one file
/// to the next.
class Tokens final : public Source {
 public:
  /// Maps the files at `paths`, for samples of `length` tokens. `dtype` is the integer type of the
  /// tokens, and is required unless the files are `.npy` or have llm.c's header. The paths may
  /// instead be `s3://` URLs, each of an object, a glob or a folder. `options` has the rest.
  Tokens(const std::vector<std::filesystem::path>& paths, int64_t length,
         std::optional<c10::ScalarType> dtype = std::nullopt, const TokenOptions& options = {});
  ~Tokens() override;

  int64_t size() const override { return ends_.back(); }
  std::vector<Field> fields() const override;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const override;
  std::vector<std::string> locations() const override;

 private:
  struct File;

  int64_t length_;
  std::optional<int64_t> end_token_;
  std::vector<File> files_;
  std::vector<int64_t> ends_;  ///< For each file, the windows up to its end.
};

}  // namespace dlrt::data
