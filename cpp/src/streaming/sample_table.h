#pragma once

#include <atomic>
#include <map>

#include "streaming/dataset_index.h"
#include "streaming/downloader.h"

namespace dlrt::data {

/// One shard's samples: those of a table in its index, or else windows at even steps.
struct SampleRange {
  S3Object object;
  int64_t count = 0;
  S3Object index;
  uint64_t offset = 0;  ///< Of the table in the index, or of the first window in the object.
  uint64_t step = 0;    ///< 0 with a table.
  uint64_t bytes = 0;   ///< Of a window.
  std::optional<uint64_t> header_hash;  ///< Of all before the first window, if the index has it.
};

/// Of tar files, by the index's table of that `kind`.
std::vector<SampleRange> tar_ranges(const std::vector<RemoteShard>& shards, const char* kind);

/// Says where each sample is in its shard. It downloads the index's tables a page at a time, and
/// checks a token file's header against the index when the file is first used. Thread safe.
class SampleTable {
 public:
  /// `find_again` gives the same ranges by the index as it is now.
  SampleTable(const std::vector<SampleRange>& ranges,
              std::function<std::vector<SampleRange>()> find_again)
      : ranges_(ranges), find_again_(std::move(find_again)) {}

  /// With no `downloader`, nothing if it would have to download.
  std::optional<IndexEntry> find(size_t range, int64_t sample, Downloader* downloader);

 private:
  struct Page {
    std::mutex mutex;  ///< Held while it is downloaded.
    std::atomic<bool> is_there = false;
    std::string content;
  };

  std::shared_ptr<const Page> page(size_t range, int64_t first, Downloader* downloader);
  std::string download(size_t number, int64_t first, Downloader& downloader);

  const std::vector<SampleRange>& ranges_;
  const std::function<std::vector<SampleRange>()> find_again_;
  std::mutex mutex_;
  std::map<std::pair<size_t, int64_t>, std::shared_ptr<Page>> pages_;
  std::mutex renewal_mutex_;
  std::vector<SampleRange> renewed_;  ///< Empty until the index is replaced.
};

}  // namespace dlrt::data
