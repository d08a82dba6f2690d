#pragma once

#include <memory>
#include <string>

#include "dlrt/source.h"

namespace dlrt::data {

/// The samples of WebDataset's tar files, whatever they hold: members that follow one another, and
/// whose names are the same up to the first dot. Derive from it, and decode them in `read`.
class Shards : public Source {
 public:
  /// One file of a sample.
  struct Member {
    std::string name;   ///< As in the archive.
    std::string bytes;  ///< Its content.
  };

  /// `paths` are local files, or `s3://` URLs as for `Tokens`, which stream by `options`.
  explicit Shards(const std::vector<std::filesystem::path>& paths,
                  const StreamOptions& options = {});
  ~Shards() override;

  int64_t size() const final;
  std::vector<std::string> locations() const final;

  /// The members of each of `samples`. Thread safe.
  std::vector<std::vector<Member>> members(std::span<const Sample> samples) const;
  /// The path or the URL of the shard that holds sample `index`.
  std::string shard_of(int64_t index) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dlrt::data
