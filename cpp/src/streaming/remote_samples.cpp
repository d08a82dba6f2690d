#include "streaming/remote_samples.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "support/hash.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt::data {
namespace {

// These decide the order, and so are stored format. A small dataset has small blocks and a small
// window, so that a cache of a tenth of it is enough.
constexpr uint64_t least_block_bytes = 8 << 10;
constexpr uint64_t most_block_bytes = 1 << 20;
constexpr uint64_t blocks_wanted = 2048;
constexpr uint64_t least_windows = 32;
constexpr uint64_t most_window_blocks = 1024;

/// Neighbouring blocks that are announced together come in requests of up to this size.
constexpr uint64_t request_bytes = 2 << 20;
/// A hard link may lead anywhere in its archive, so a piece is cut off at so many mean blocks.
constexpr uint64_t largest_piece = 16;
/// Samples that were gathered and never read are dropped beyond this.
constexpr size_t most_gathered_bytes = 1 << 30;

/// The cache may have evicted a piece since. To prefetch one that it still has costs little.
constexpr std::chrono::seconds prefetches_kept{5};
constexpr std::chrono::milliseconds mappings_kept{250};

/// Differs in a forked child, and unlike `getpid` costs no system call for each sample.
int forks_so_far() {
  static int forks = 0;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

/// Returns whether `content` has the entry's hash, and cuts it down to the sample.
bool verify_and_trim(std::string& content, const IndexEntry& entry) {
  if (short_hash_of(content) != entry.hash) return false;
  content.erase(content.size() - entry.trail).erase(0, entry.lead);
  return true;
}

}  // namespace

/// What a fork cannot take over. Pieces are known by their first samples.
struct RemoteSamples::Process {
  using Prefetches = std::unordered_map<int64_t, std::shared_future<void>>;

  explicit Process(const RemoteSamples& samples) : table(samples.ranges_, samples.find_again_) {}

  const std::shared_future<void>* prefetch_of(int64_t first) const {
    for (const Prefetches* each : {&recent, &earlier}) {
      if (const auto found = each->find(first); found != each->end()) return &found->second;
    }
    return nullptr;
  }

  const int owner = forks_so_far();
  SampleTable table;
  MappedPieces mapped;
  std::mutex mutex;
  Prefetches recent;  ///< They are forgotten in two steps.
  Prefetches earlier;
  std::chrono::steady_clock::time_point recent_since;
  std::unordered_set<int64_t> brought;  ///< By a read, which does that only once for a piece.
  std::unordered_map<int64_t, std::string> gathered;
  size_t gathered_bytes = 0;
  std::atomic<bool> has_read = false;
  std::atomic<bool> has_warned = false;
  Downloader downloader;
};

RemoteSamples::RemoteSamples(std::vector<SampleRange> ranges, const StreamOptions& options)
    : ranges_(std::move(ranges)), starts_{0} {
  uint64_t bytes = 0;
  for (const SampleRange& range : ranges_) {
    const std::string name = range.object.url.substr(range.object.url.rfind('/'));
    part_.shards = short_hash_of(fmt::format("{} {} {}", part_.shards, name, range.count));
    starts_.push_back(part_.size += range.count);
    const std::string version = fmt::format("{} {}", range.object.url, range.object.etag);
    versions_.push_back(short_hash_of(version));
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
  block_bytes_ = DiskCache::footprint(block * mean + ranges_[0].bytes - ranges_[0].step);
  // The window that is being read, the next, and room to evict in batches.
  least_bytes_ = (2 * window + window / 2 + 1) * block_bytes_;
  const uint64_t limit = cache_.emplace(options, least_bytes_).limit();
  fits_cache_ = (part_.size / block + ranges_.size()) * block_bytes_ <= limit / 2;
  is_small_ = fits_cache_ && bytes < blocks_wanted * most_block_bytes;
}

RemoteSamples::RemoteSamples(const std::vector<RemoteShard>& shards, const char* kind,
                             const StreamOptions& options)
    : RemoteSamples(tar_ranges(shards, kind), options) {
  find_again_ = [this, kind, index = options.index] {
    const std::vector<std::string> all = urls();
    return tar_ranges(find_shards({all.begin(), all.end()}, {"*.tar"}, index), kind);
  };
}

RemoteSamples::~RemoteSamples() {
  if (Process* own = process_; own != nullptr && own->owner == forks_so_far()) delete own;
}

void RemoteSamples::require_room_for(const std::vector<const RemoteSamples*>& streams) {
  std::map<Path, std::pair<uint64_t, uint64_t>> caches;
  for (const RemoteSamples* each : streams) {
    if (!each->cache_) continue;
    auto& [least, limit] =
        caches.try_emplace(each->cache_->directory(), 0, UINT64_MAX).first->second;
    least += each->least_bytes_;
    limit = std::min(limit, each->cache_->limit());
  }
  for (const auto& [directory, sizes] : caches) {
    const auto [least, limit] = sizes;
    require(
        least <= limit,
        "the mixture's sources share the cache in {}, and need at least {} bytes ({}) together, "
        "but it is limited to {}. Give each of them that cache_bytes, or a cache_dir of its own.",
        directory.string(), least, in_units(static_cast<double>(least)), limit);
  }
}

RemoteSamples::Process& RemoteSamples::process() const {
  Process* known = process_;
  if (known != nullptr && known->owner == forks_so_far()) return *known;
  auto own = std::make_unique<Process>(*this);
  return process_.compare_exchange_strong(known, own.get()) ? *own.release() : *known;
}

std::vector<std::string> RemoteSamples::urls() const {
  std::vector<std::string> all(ranges_.size());
  std::ranges::transform(ranges_, all.begin(), [](const auto& range) { return range.object.url; });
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

IndexEntry RemoteSamples::entry(int64_t index) const {
  Process& own = process();
  const size_t range = range_of(index);
  const int64_t sample = index - starts_[range];
  const auto found =
      std::make_shared<std::optional<IndexEntry>>(own.table.find(range, sample, nullptr));
  const auto download = [=, &own] { *found = own.table.find(range, sample, &own.downloader); };
  if (!*found) Downloader::wait(own.downloader.start(download, /*is_urgent=*/true));
  return found->value_or(IndexEntry{});
}

std::optional<DiskCache::Extent> RemoteSamples::find_extent(Process& own, const Piece& piece,
                                                            bool may_download) const {
  Downloader* downloader = may_download ? &own.downloader : nullptr;
  const auto first = own.table.find(piece.range, piece.first - starts_[piece.range], downloader);
  const auto last = own.table.find(piece.range, piece.end - 1 - starts_[piece.range], downloader);
  if (!first || !last) return std::nullopt;
  const uint64_t end = std::max(last->offset + last->bytes, first->offset);
  return DiskCache::Extent{versions_[piece.range], first->offset,
                           std::min(end - first->offset, largest_piece * block_bytes_)};
}

void RemoteSamples::fetch(Process& own, const std::vector<Piece>& pieces) const {
  const auto download = [&](uint64_t offset, std::span<char> into) {
    own.downloader.read(ranges_[pieces[0].range].object, offset, into);
  };
  try {
    std::vector<DiskCache::Extent> extents(pieces.size());
    for (size_t i = 0; i < pieces.size(); ++i)
      extents[i] = find_extent(own, pieces[i], true).value_or(DiskCache::Extent{});
    if (cache_) cache_->fetch(std::move(extents), download, own.downloader.stop_token());
  } catch (const std::system_error& error) {
    if (!own.downloader.stop_token().stop_requested() && !own.has_warned.exchange(true))
      warn("cannot write to the cache, so samples are read one by one, which is slow: {}",
           error.what());
  } catch (const Error&) {
    return;
  }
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
  if (!is_small_ && std::ssize(own.recent) > 4 * part_.window)
    own.earlier = std::exchange(own.recent, {});

  // They keep the order in which they are needed.
  std::vector<std::vector<Piece>> requests;
  std::map<std::pair<size_t, int64_t>, size_t> request_of;
  const auto blocks = static_cast<int64_t>(std::max<uint64_t>(request_bytes / block_bytes_, 1));
  const auto add = [&](const Piece& piece) {
    const auto [known, is_new] = request_of.try_emplace(
        {piece.range, piece.first / part_.block / (is_small_ ? blocks : 1)}, requests.size());
    std::vector<Piece>& pieces = is_new ? requests.emplace_back() : requests[known->second];
    if (std::ranges::count(pieces, piece.first, &Piece::first) == 0) pieces.push_back(piece);
  };
  for (const Sample& sample : samples) {
    const int64_t start = sample.index / part_.block * part_.block;
    for (int64_t next = start; next < std::min(start + part_.block, size());) {
      const Piece piece = piece_of(next);
      if (own.prefetch_of(piece.first) == nullptr) add(piece);
      next = piece.end;
    }
  }
  for (const std::vector<Piece>& pieces : requests) {
    const auto started = own.downloader.start([this, &own, pieces] { fetch(own, pieces); },
                                              /*is_urgent=*/false);
    for (const Piece& piece : pieces) own.recent[piece.first] = started;
  }
}

void RemoteSamples::wait_for(std::span<const Sample> samples) const {
  Process& own = process();
  std::vector<std::shared_future<void>> prefetches;
  {
    const std::scoped_lock lock(own.mutex);
    for (const Sample& sample : samples) {
      if (const auto* found = own.prefetch_of(piece_of(sample.index).first))
        prefetches.push_back(*found);
    }
  }
  for (const auto& each : prefetches) Downloader::wait(each);
}

std::shared_ptr<MappedPiece> RemoteSamples::find_mapped(Process& own, const Piece& piece,
                                                        bool may_download) const {
  if (auto known = own.mapped.find(piece.first)) return known;
  const auto extent = find_extent(own, piece, may_download);
  Pages pages = cache_ && extent ? cache_->map(*extent) : Pages();
  if (!extent || !pages) return nullptr;
  auto mapped = std::make_shared<MappedPiece>(*extent, std::move(pages), piece.end - piece.first);
  const auto expire = [&own] {
    poll_until(mappings_kept, [&] { return own.downloader.stop_token().stop_requested(); });
    own.mapped.drop_all();
  };
  if (own.mapped.keep(piece.first, mapped)) own.downloader.start(expire, /*is_urgent=*/true);
  return mapped;
}

bool RemoteSamples::read_cached(Process& own, int64_t index, bool may_download,
                                std::string& content) const {
  const Piece piece = piece_of(index);
  const auto entry = own.table.find(piece.range, index - starts_[piece.range],
                                    may_download ? &own.downloader : nullptr);
  const std::shared_ptr<MappedPiece> mapped = find_mapped(own, piece, may_download);
  if (!entry || !mapped) return false;
  if (--mapped->unread <= 0) own.mapped.drop(piece.first);
  const uint64_t offset = entry->offset - mapped->extent.offset;
  if (offset > mapped->extent.bytes || entry->bytes > mapped->extent.bytes - offset) return false;
  content.assign(reinterpret_cast<const char*>(mapped->pages.get()) + offset, entry->bytes);
  return ranges_[piece.range].step > 0 || verify_and_trim(content, *entry);
}

std::string RemoteSamples::download(Process& own, int64_t index, bool with_block) const {
  const Piece piece = piece_of(index);
  if (with_block) fetch(own, {piece});
  std::string content;
  if (read_cached(own, index, true, content)) return content;
  const SampleRange& range = ranges_[piece.range];
  const IndexEntry entry =
      own.table.find(piece.range, index - starts_[piece.range], &own.downloader)
          .value_or(IndexEntry{});
  content = own.downloader.read(range.object, entry.offset, entry.bytes);
  if (range.step == 0 && !verify_and_trim(content, entry)) {
    fail("{} has changed since it was indexed, at byte {}. Upload it again, or run dlrt index.",
         range.object.url, entry.offset);
  }
  return content;
}

std::shared_future<void> RemoteSamples::start_download(
    Process& own, int64_t index, const std::function<void(std::string)>& deliver) const {
  const std::scoped_lock lock(own.mutex);
  // The first batch is quicker without its blocks.
  const bool with_block =
      own.has_read && fits_cache_ && own.brought.insert(piece_of(index).first).second;
  return own.downloader.start([=, this, &own] { deliver(download(own, index, with_block)); },
                              /*is_urgent=*/true);
}

void RemoteSamples::gather(std::span<const Sample> samples) const {
  Process& own = process();
  std::vector<std::shared_future<void>> downloads;
  for (const Sample& sample : samples) {
    if (find_mapped(own, piece_of(sample.index), false)) continue;
    if (const std::scoped_lock lock(own.mutex); own.gathered.contains(sample.index)) continue;
    downloads.push_back(start_download(own, sample.index, [&own, sample](std::string content) {
      const std::scoped_lock lock(own.mutex);
      if (own.gathered_bytes > most_gathered_bytes) {
        own.gathered.clear();
        own.gathered_bytes = 0;
      }
      std::string& place = own.gathered[sample.index];
      own.gathered_bytes += content.size() - place.size();
      place = std::move(content);
    }));
  }
  for (const auto& each : downloads) Downloader::wait(each);
  own.has_read = true;
}

void RemoteSamples::read(int64_t index, std::string& content) const {
  Process& own = process();
  {
    const std::scoped_lock lock(own.mutex);
    if (auto found = own.gathered.extract(index)) {
      content = std::move(found.mapped());
      own.gathered_bytes -= content.size();
      return;
    }
  }
  if (read_cached(own, index, false, content)) return;
  const auto result = std::make_shared<std::string>();  // Ctrl-C leaves the download behind.
  Downloader::wait(start_download(own, index, [=](std::string all) { *result = std::move(all); }));
  content = std::move(*result);
  own.has_read = true;
}

}  // namespace dlrt::data
