#include "streaming/sample_table.h"

#include <cstring>

#include "support/hash.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr int64_t entries_a_page = 1024;
constexpr size_t most_pages = 4096;

}  // namespace

std::vector<SampleRange> tar_ranges(const std::vector<RemoteShard>& shards, const char* kind) {
  std::vector<SampleRange> ranges;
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

std::optional<IndexEntry> SampleTable::find(size_t range, int64_t sample, Downloader* downloader) {
  const SampleRange& shard = ranges_[range];
  if (shard.step > 0) {
    // What is in the cache has been checked already.
    if (shard.header_hash && downloader != nullptr) page(range, 0, downloader);
    return IndexEntry{shard.offset + sample * shard.step, shard.bytes};
  }
  const int64_t first = sample / entries_a_page * entries_a_page;
  const std::shared_ptr<const Page> entries = page(range, first, downloader);
  if (!entries) return std::nullopt;
  IndexEntry entry;
  std::memcpy(&entry, &entries->content[(sample - first) * sizeof(entry)], sizeof(entry));
  if (entry.offset > shard.object.bytes || entry.bytes > shard.object.bytes - entry.offset)
    fail("{} is damaged. Make it again with dlrt index.", shard.index.url);
  return entry;
}

std::shared_ptr<const SampleTable::Page> SampleTable::page(size_t range, int64_t first,
                                                           Downloader* downloader) {
  std::unique_lock lock(mutex_);
  if (pages_.size() > most_pages) pages_.clear();
  std::shared_ptr<Page>& slot = pages_[{range, first}];
  if (!slot) slot = std::make_shared<Page>();
  std::shared_ptr<Page> found = slot;
  lock.unlock();
  if (found->is_there) return found;
  if (downloader == nullptr) return nullptr;
  const std::scoped_lock downloading(found->mutex);
  if (!found->is_there) found->content = download(range, first, *downloader);
  found->is_there = true;
  return found;
}

std::string SampleTable::download(size_t number, int64_t first, Downloader& downloader) {
  const SampleRange& shard = ranges_[number];
  if (shard.header_hash) {
    std::string header = downloader.read(shard.object, 0, shard.offset);
    if (short_hash_of(header) != shard.header_hash)
      fail("{} has changed since it was indexed. Upload it again, or run dlrt index.",
           shard.object.url);
    return header;
  }
  const auto read = [&](const SampleRange& range) {
    return downloader.read(range.index, range.offset + first * sizeof(IndexEntry),
                           std::min(entries_a_page, range.count - first) * sizeof(IndexEntry));
  };
  std::unique_lock lock(renewal_mutex_);
  const SampleRange tried = renewed_.empty() ? shard : renewed_[number];
  lock.unlock();
  try {
    return read(tried);
  } catch (const Error&) {
    // The folder may have been indexed again, after shards were added to it.
    if (downloader.stop_token().stop_requested()) throw;
    lock.lock();
    if (renewed_.empty() || renewed_[number].index.etag == tried.index.etag)
      renewed_ = find_again_();
    const SampleRange now = renewed_[number];
    lock.unlock();
    if (now.object.etag != shard.object.etag || now.count != shard.count)
      fail("{} was replaced while it was being read.", shard.object.url);
    return read(now);
  }
}

}  // namespace dlrt::data
