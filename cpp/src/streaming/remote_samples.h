#pragma once

#include <atomic>
#include <future>
#include <memory>

#include "streaming/mapped_pieces.h"
#include "streaming/sample_table.h"

namespace dlrt::data {

/// The samples of shards on S3, as bytes. Neighbours are downloaded together, a block at a time,
/// when a loader announces them. Any other sample brings its block if the cache can keep them all,
/// and is otherwise read by itself. Thread safe, and it works in a fork.
class RemoteSamples {
 public:
  RemoteSamples(std::vector<SampleRange> ranges, const StreamOptions& options);
  /// Of tar files, by the index's table of that `kind`.
  RemoteSamples(const std::vector<RemoteShard>& shards, const char* kind,
                const StreamOptions& options);
  RemoteSamples(const RemoteSamples&) = delete;
  ~RemoteSamples();

  /// Refuses streams that are read together, and whose shared cache is too small for all of them.
  static void require_room_for(const std::vector<const RemoteSamples*>& streams);

  int64_t size() const { return part_.size; }
  Layout layout() const { return {.parts = {part_}, .is_small = is_small_}; }
  std::vector<std::string> urls() const;
  const std::string& url_of(int64_t index) const { return ranges_[range_of(index)].object.url; }
  IndexEntry entry(int64_t index) const;

  // As those of `Source`.
  void prefetch(std::span<const Sample> samples) const;
  void wait_for(std::span<const Sample> samples) const;
  void gather(std::span<const Sample> samples) const;
  /// Replaces `content`, whose memory is used again.
  void read(int64_t index, std::string& content) const;

 private:
  struct Process;
  /// The part of a block that one shard holds.
  struct Piece {
    size_t range = 0;
    int64_t first = 0;  ///< These count the source's samples.
    int64_t end = 0;
  };

  Process& process() const;
  size_t range_of(int64_t index) const;
  Piece piece_of(int64_t index) const;
  /// Unless `may_download`, these give nothing if a page of the table is lacking.
  std::optional<DiskCache::Extent> find_extent(Process& own, const Piece& piece,
                                               bool may_download) const;
  std::shared_ptr<MappedPiece> find_mapped(Process& own, const Piece& piece,
                                           bool may_download) const;
  bool read_cached(Process& own, int64_t index, bool may_download, std::string& content) const;
  /// Brings pieces of one shard into the cache. A failure shows when a sample is read.
  void fetch(Process& own, const std::vector<Piece>& pieces) const;
  std::string download(Process& own, int64_t index, bool with_block) const;
  std::shared_future<void> start_download(Process& own, int64_t index,
                                          const std::function<void(std::string)>& deliver) const;

  const std::vector<SampleRange> ranges_;
  std::function<std::vector<SampleRange>()> find_again_;
  std::vector<int64_t> starts_;     ///< Of each range, and then the size.
  std::vector<uint64_t> versions_;  ///< Of each range, for the cache.
  Layout::Part part_;
  uint64_t block_bytes_ = 0;  ///< On average, in the cache.
  uint64_t least_bytes_ = 0;
  bool fits_cache_ = false;
  bool is_small_ = false;
  std::optional<DiskCache> cache_;
  mutable std::atomic<Process*> process_ = nullptr;
};

}  // namespace dlrt::data
