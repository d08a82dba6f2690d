#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "dlrt/source.h"

namespace dlrt::data {

/// Memory-mapped files of tokens, cut into windows. A sample is `length` tokens and the same moved
/// on by one, both as int64. Windows lie end to end, and none crosses from one file to the next.
class Tokens final : public Source {
 public:
  /// Maps the files at `paths`, for samples of `length` tokens. `dtype` is the integer type of the
  /// tokens, and is required unless the files are `.npy` or have llm.c's header.
  Tokens(const std::vector<std::filesystem::path>& paths, int64_t length,
         std::optional<c10::ScalarType> dtype = std::nullopt);
  ~Tokens() override;

  int64_t size() const override { return ends_.back(); }
  std::vector<Field> fields() const override;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const override;

 private:
  struct File;

  int64_t length_;
  std::vector<File> files_;
  std::vector<int64_t> ends_;  ///< For each file, the windows up to its end.
};

}  // namespace dlrt::data
