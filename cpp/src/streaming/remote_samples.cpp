#include "streaming/remote_samples.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

#include "streaming/downloader.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

// These decide the order, and so are stored format. A small dataset has small blocks and a small
// window, so that a cache of a tenth of it is enough.
constexpr uint64_t least_block_bytes = 8 << 10;
constexpr uint64_t most_block_bytes = 1 << 20;
constexpr uint64_t blocks_wanted = 2048;
constexpr uint64_t least_windows = 32;
constexpr uint64_t most_window_blocks = 1024;

constexpr int64_t entries_a_page = 1024;
constexpr size_t most_pages = 4096;

/// The cache may have evicted a piece since. To prefetch one that it still has costs little.
constexpr std::chrono::seconds prefetches_kept{5};

/// Returns whether `content` has the entry's hash, and cuts it down to the sample.
bool verify_and_trim(std::string& content, const IndexEntry& entry) {
  if (short_hash_of(std::as_bytes(std::span(content))) != entry.hash) return false;
  content.erase(content.size() - entry.trail).erase(0, entry.lead);
  return true;
}

}  // namespace

/// What a fork cannot take over.
struct RemoteSamples::Process {
  struct Page {
    std::mutex mutex;  ///< Held while it is downloaded.
    std::atomic<bool> is_there = false;
    std::string entries;
  };
  using Prefetches = std::unordered_map<int64_t, std::shared_future<void>>;

  std::shared_future<void> prefetch_of(int64_t first) {
    for (const Prefetches* each : {&recent, &earlier}) {
      if (const auto found = each->find(first); found != each->end()) return found->second;
    }
    return {};
  }

  const pid_t owner = getpid();
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Page>> pages;  ///< By their first samples, as are
  Prefetches recent;                                         ///< the pieces,
  Prefetches earlier;                                        ///< which are forgotten in two steps.
  std::chrono::steady_clock::time_point recent_since;
  std::atomic<bool> has_warned = false;
  Downloader downloader;
};

std::vector<RemoteSamples::Range> RemoteSamples::tar_ranges(const std::vector<RemoteShard>& shards,
                                                            const char* kind) {
  std::vector<Range> ranges;
  for (const RemoteShard& shard : shards) {
    const std::string& url = shard.object.url;
    if (!shard.description.contains(kind))
      fail("{} is not indexed yet. Run this once: dlrt index {}", url,
           url.substr(0, url.rfind('/')));
    const nlohmann::json& table = shard.description[kind];
    if (table.contains("problem"))
      fail("cannot read {}: {}", url, table["problem"].get<std::string>());
    ranges.push_back({shard.object, table.at("count"), shard.index,
                      shard.tables_offset + table.at("offset").get<uint64_t>()});
  }
  return ranges;
}

RemoteSamples::RemoteSamples(std::vector<Range> ranges, const CacheOptions& cache)
    : ranges_(std::move(ranges)), starts_{0} {
  uint64_t bytes = 0;
  for (const Range& range : ranges_) {
    starts_.push_back(part_.size += range.count);
    if (range.count > 0) bytes += range.step > 0 ? range.step * range.count : range.object.bytes;
  }
  if (part_.size == 0) return;
  const uint64_t mean = std::max<uint64_t>(bytes / part_.size, 1);
  const uint64_t block = std::max<uint64_t>(
      std::clamp(bytes / blocks_wanted, least_block_bytes, most_block_bytes) / mean, 1);
  const uint64_t window = std::clamp<uint64_t>(std::bit_floor(part_.size / block / least_windows),
                                               2, most_window_blocks);
  part_.block = static_cast<int64_t>(block);
  part_.window = static_cast<int64_t>(window);
  const uint64_t footprint =
      DiskCache::footprint(block * mean + ranges_[0].bytes - ranges_[0].step);
  largest_piece_ = 16 * footprint;
  // The window that is being read, the next, and room to evict in batches.
  cache_.emplace(cache, (2 * window + window / 2 + 1) * footprint);
}

RemoteSamples::~RemoteSamples() {
  if (Process* own = process_; own != nullptr && own->owner == getpid()) delete own;
}

RemoteSamples::Process& RemoteSamples::process() const {
  Process* known = process_;
  if (known != nullptr && known->owner == getpid()) return *known;
  auto own = std::make_unique<Process>();
  return process_.compare_exchange_strong(known, own.get()) ? *own.release() : *known;
}

std::vector<std::string> RemoteSamples::urls() const {
  std::vector<std::string> all(ranges_.size());
  std::ranges::transform(ranges_, all.begin(), [](const Range& range) { return range.object.url; });
  return all;
}

size_t RemoteSamples::range_of(int64_t index) const {
  require(index >= 0 && index < size(), "there is no sample {} among {}", index, size());
  return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
}

RemoteSamples::Piece RemoteSamples::piece_of(int64_t index) const {
  const size_t range = range_of(index);
  const int64_t block = index / part_.block * part_.block;
  return {range, std::max(block, starts_[range]),
          std::min(block + part_.block, starts_[range + 1])};
}

std::optional<IndexEntry> RemoteSamples::find_entry(int64_t index, bool may_download) const {
  const size_t number = range_of(index);
  const Range& range = ranges_[number];
  const int64_t place = index - starts_[number];
  if (range.step > 0) return IndexEntry{range.offset + place * range.step, range.bytes};

  Process& own = process();
  const int64_t first = place / entries_a_page * entries_a_page;
  std::unique_lock lock(own.mutex);
  if (own.pages.size() > most_pages) own.pages.clear();
  std::shared_ptr<Process::Page>& slot = own.pages[starts_[number] + first];
  if (!slot) slot = std::make_shared<Process::Page>();
  const std::shared_ptr<Process::Page> page = slot;
  lock.unlock();
  if (!page->is_there) {
    if (!may_download) return std::nullopt;
    const std::scoped_lock downloading(page->mutex);
    if (!page->is_there) {
      page->entries =
          own.downloader.read(range.index, range.offset + first * sizeof(IndexEntry),
                              std::min(entries_a_page, range.count - first) * sizeof(IndexEntry));
    }
    page->is_there = true;
  }
  IndexEntry entry;
  std::memcpy(&entry, &page->entries[(place - first) * sizeof(entry)], sizeof(entry));
  if (entry.offset > range.object.bytes || entry.bytes > range.object.bytes - entry.offset)
    fail("{} is damaged. Make it again with dlrt index.", range.index.url);
  return entry;
}

IndexEntry RemoteSamples::entry(int64_t index) const {
  const auto found = std::make_shared<std::optional<IndexEntry>>(find_entry(index, false));
  if (!*found)
    Downloader::wait(
        process().downloader.start([=, this] { *found = find_entry(index, true); }, true));
  return found->value_or(IndexEntry{});
}

std::optional<RemoteSamples::Extent> RemoteSamples::find_extent(const Piece& piece,
                                                                bool may_download) const {
  const auto first = find_entry(piece.first, may_download);
  const auto last = find_entry(piece.end - 1, may_download);
  if (!first || !last) return std::nullopt;
  // A hard link may lead anywhere in its archive. Samples outside the extent are read alone.
  const uint64_t end = std::max(last->offset + last->bytes, first->offset);
  const uint64_t bytes = std::min(end - first->offset, largest_piece_);
  const S3Object& object = ranges_[piece.range].object;
  return Extent{first->offset, bytes,
                hash_of(fmt::format("{} {} {} {}", object.url, object.etag, first->offset, bytes))};
}

void RemoteSamples::prefetch(std::span<const Sample> samples) const {
  Process& own = process();
  const std::scoped_lock lock(own.mutex);
  if (const auto now = std::chrono::steady_clock::now();
      now - own.recent_since > prefetches_kept && !own.has_warned) {
    const auto is_done = [](const auto& each) {
      return each.second.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    };
    for (auto* prefetches : {&own.recent, &own.earlier}) std::erase_if(*prefetches, is_done);
    own.recent_since = now;
  }
  for (const Sample& sample : samples) {
    const Piece piece = piece_of(sample.index);
    if (own.prefetch_of(piece.first).valid()) continue;
    if (std::ssize(own.recent) > 4 * part_.window) own.earlier = std::exchange(own.recent, {});
    const auto fetch = [this, &own, piece] {
      try {
        const Extent extent = find_extent(piece, true).value_or(Extent{});
        const auto whole = [&] {
          return own.downloader.read(ranges_[piece.range].object, extent.offset, extent.bytes);
        };
        if (cache_) cache_->fetch(extent.name, whole, own.downloader.stop_token());
      } catch (const std::system_error& error) {
        if (!own.downloader.stop_token().stop_requested() && !own.has_warned.exchange(true))
          warn("cannot write to the cache, so samples are read one by one, which is slow: {}",
               error.what());
      } catch (const Error&) {
        return;  // It comes again when a sample is read.
      }
    };
    own.recent[piece.first] = own.downloader.start(fetch, /*is_urgent=*/false);
  }
}

void RemoteSamples::wait_for(std::span<const Sample> samples) const {
  Process& own = process();
  for (const Sample& sample : samples) {
    std::unique_lock lock(own.mutex);
    const std::shared_future<void> prefetch = own.prefetch_of(piece_of(sample.index).first);
    lock.unlock();
    if (prefetch.valid()) Downloader::wait(prefetch);
  }
}

std::optional<std::string> RemoteSamples::read_cached(int64_t index, bool may_download) const {
  const Piece piece = piece_of(index);
  const auto entry = find_entry(index, may_download);
  const auto extent = find_extent(piece, may_download);
  if (!cache_ || !entry || !extent || entry->offset < extent->offset) return std::nullopt;
  auto content = cache_->read(extent->name, entry->offset - extent->offset, entry->bytes);
  if (content && ranges_[piece.range].step == 0 && !verify_and_trim(*content, *entry))
    return std::nullopt;
  return content;
}

std::string RemoteSamples::download(int64_t index) const {
  if (auto content = read_cached(index, true)) return *std::move(content);
  const Range& range = ranges_[range_of(index)];
  const IndexEntry entry = find_entry(index, true).value_or(IndexEntry{});
  std::string content = process().downloader.read(range.object, entry.offset, entry.bytes);
  if (range.step == 0 && !verify_and_trim(content, entry)) {
    fail("{} has changed since it was indexed, at byte {}. Upload it again, or run dlrt index.",
         range.object.url, entry.offset);
  }
  return content;
}

std::vector<std::string> RemoteSamples::read(std::span<const Sample> samples) const {
  // Shared, since an error or Ctrl-C leaves downloads behind.
  const auto contents = std::make_shared<std::vector<std::string>>(samples.size());
  std::vector<std::shared_future<void>> downloads;
  for (size_t i = 0; i < samples.size(); ++i) {
    const int64_t index = samples[i].index;
    if (auto content = read_cached(index, false)) {
      (*contents)[i] = *std::move(content);
    } else {
      downloads.push_back(
          process().downloader.start([=, this] { (*contents)[i] = download(index); }, true));
    }
  }
  for (const auto& each : downloads) Downloader::wait(each);
  return std::move(*contents);
}

}  // namespace dlrt::data
