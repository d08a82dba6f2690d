#pragma once

#include <atomic>
#include <memory>

#include "streaming/dataset_index.h"
#include "streaming/disk_cache.h"

namespace dlrt::data {

/// The samples of shards on S3, as bytes. Neighbours are downloaded together, a block at a time,
/// when a loader announces them. Any other sample is read by itself. Thread safe, and it works in
/// a fork.
class RemoteSamples {
 public:
  /// One shard's samples: those of a table in its index, or else windows at even steps.
  struct Range {
    S3Object object;
    int64_t count = 0;
    S3Object index;
    uint64_t offset = 0;  ///< Of the table in the index, or of the first window in the object.
    uint64_t step = 0;    ///< 0 with a table.
    uint64_t bytes = 0;   ///< Of a window.
  };
  /// Of tar files, by the index's table of that `kind`.
  static std::vector<Range> tar_ranges(const std::vector<RemoteShard>& shards, const char* kind);

  RemoteSamples(std::vector<Range> ranges, const CacheOptions& cache);
  RemoteSamples(const RemoteSamples&) = delete;
  ~RemoteSamples();

  int64_t size() const { return part_.size; }
  Layout layout() const { return {{part_}}; }
  std::vector<std::string> urls() const;
  const std::string& url_of(int64_t index) const { return ranges_[range_of(index)].object.url; }
  IndexEntry entry(int64_t index) const;

  void prefetch(std::span<const Sample> samples) const;
  void wait_for(std::span<const Sample> samples) const;
  std::vector<std::string> read(std::span<const Sample> samples) const;

 private:
  struct Process;
  /// The part of a block that one shard holds.
  struct Piece {
    size_t range = 0;
    int64_t first = 0;  ///< These count the source's samples.
    int64_t end = 0;
  };
  struct Extent {
    uint64_t offset = 0;
    uint64_t bytes = 0;
    std::string name;  ///< In the cache.
  };

  Process& process() const;
  size_t range_of(int64_t index) const;
  Piece piece_of(int64_t index) const;
  /// Unless `may_download`, nothing if a page of the table is lacking.
  std::optional<IndexEntry> find_entry(int64_t index, bool may_download) const;
  std::optional<Extent> find_extent(const Piece& piece, bool may_download) const;
  std::optional<std::string> read_cached(int64_t index, bool may_download) const;
  std::string download(int64_t index) const;

  const std::vector<Range> ranges_;
  std::vector<int64_t> starts_;  ///< Of each range, and then the size.
  Layout::Part part_;
  uint64_t largest_piece_ = 0;
  std::optional<DiskCache> cache_;
  mutable std::atomic<Process*> process_ = nullptr;
};

}  // namespace dlrt::data
