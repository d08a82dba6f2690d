#include "streaming/dataset_index.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "storage/stores.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// Enough for the description of a few hundred shards to come in the first request.
constexpr uint64_t first_index_bytes = 64 << 10;

std::string folder_of(const std::string& url) {
  return url.substr(0, url.rfind('/') + 1);
}

bool matches_glob(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
}

/// Lists each folder and reads each index once.
class ShardFinder {
 public:
  explicit ShardFinder(std::optional<std::string> index) : given_index_(std::move(index)) {
    if (!given_index_) return;
    list(folder_of(*given_index_), /*is_deep=*/false);
    if (!objects_.contains(*given_index_))
      fail("there is no index at {0}. Make it with: dlrt index FOLDER --out {0}", *given_index_);
  }

  /// Adds the shards that `patterns` match in `base`, and returns whether there were any.
  bool add(const std::string& base, const std::vector<std::string>& patterns) {
    const bool is_deep = patterns[0].find('/') != std::string::npos;
    const auto is_wanted = [&](const std::string& url) {
      return std::ranges::any_of(
          patterns, [&](const auto& each) { return matches_glob(each, url.substr(base.size())); });
    };
    const auto require_indexed_shards = [&](const std::string& folder) {
      for (const auto& [name, description] : index_of(folder).description.items()) {
        if (is_wanted(folder + name) && !objects_.contains(folder + name))
          fail("{}{} is missing. Upload it again, or run `dlrt index {}` to go on without it.",
               folder, name, folder);
      }
    };
    const size_t before = found.size();
    list(base, is_deep);
    if (const auto exact = objects_.find(base + patterns[0]); exact != objects_.end()) {
      take(exact->second);
      return true;
    }
    for (auto each = objects_.lower_bound(base);
         each != objects_.end() && each->first.starts_with(base); ++each) {
      const std::string folder = folder_of(each->first);
      if (each->first != folder + dataset_index_name) {
        if (is_wanted(each->first)) take(each->second);
      } else if (folder == base ||
                 (is_deep && matches_glob(folder_of(patterns[0]), folder.substr(base.size())))) {
        require_indexed_shards(folder);
      }
    }
    if (given_index_ && found.size() > before) require_indexed_shards(base);
    return found.size() > before;
  }

  std::vector<RemoteShard> found;

 private:
  void list(const std::string& folder, bool is_deep) {
    if (!listed_.emplace(folder, is_deep).second) return;
    try {
      for (S3Object& each : s3_.list(folder, is_deep, {})) objects_[each.url] = each;
    } catch (const CheckpointError& error) {
      fail("cannot list {}: {}", folder, error.what());
    }
  }

  /// As a shard whose description is that of all.
  const RemoteShard& index_of(const std::string& folder) {
    const auto [known, is_new] = indexes_.try_emplace(folder);
    const auto object = objects_.find(given_index_.value_or(folder + dataset_index_name));
    if (!is_new || object == objects_.end()) return known->second;
    RemoteShard& index = known->second;
    index.index = object->second;
    try {
      constexpr size_t heading = dataset_index_magic.size() + sizeof(uint64_t);
      std::string text(std::min(index.index.bytes, first_index_bytes), '\0');
      s3_.read(index.index, 0, text, {});
      uint64_t length = UINT64_MAX;
      if (text.starts_with(dataset_index_magic) && text.size() >= heading)
        std::memcpy(&length, &text[dataset_index_magic.size()], sizeof(length));
      if (length < index.index.bytes && heading + length <= index.index.bytes) {
        index.tables_offset = heading + length;
        if (index.tables_offset > text.size()) {
          text.resize(index.tables_offset);
          s3_.read(index.index, 0, text, {});
        }
        index.description = nlohmann::json::parse(text.substr(heading, length), nullptr, false);
      }
    } catch (const CheckpointError& error) {
      fail("cannot read {}: {}", index.index.url, error.what());
    }
    if (!index.description.is_object())
      fail("{} is damaged, or is from a newer dlrt. Run: dlrt index {}", index.index.url, folder);
    return index;
  }

  void take(const S3Object& object) {
    const std::string folder = folder_of(object.url);
    const RemoteShard& index = index_of(folder);
    RemoteShard& shard =
        found.emplace_back(RemoteShard{object, {}, index.index, index.tables_offset});
    const auto entry = index.description.find(object.url.substr(folder.size()));
    if (entry == index.description.end() && given_index_) {
      fail(
          "{0} is not in the index {1}. Pass this folder's index, or run: dlrt index {2} --out {1}",
          object.url, *given_index_, folder);
    }
    if (entry == index.description.end()) return;
    shard.description = *entry;
    if (const uint64_t bytes = entry->at("bytes"); bytes != object.bytes) {
      fail(
          "{} has {} bytes, but had {} when it was indexed. Upload it again, or run: dlrt index {}",
          object.url, object.bytes, bytes, folder);
    }
  }

  const std::optional<std::string> given_index_;
  const S3Objects s3_;
  std::set<std::pair<std::string, bool>> listed_;
  std::map<std::string, S3Object> objects_;
  std::map<std::string, RemoteShard> indexes_;
};

}  // namespace

bool are_remote(const std::vector<std::filesystem::path>& paths) {
  const auto remote = std::ranges::count_if(paths, [](const auto& path) { return is_url(path); });
  require(remote == 0 || remote == std::ssize(paths),
          "a source takes either local files or URLs. To use both, make a Mixture of two sources.");
  return remote > 0;
}

std::vector<RemoteShard> find_shards(const std::vector<std::filesystem::path>& urls,
                                     const std::vector<std::string>& in_folder,
                                     const std::optional<std::string>& index) {
  require(!index || index->starts_with("s3://"), "index must be like s3://bucket/name, not {}",
          index.value_or(""));
  ShardFinder finder(index);
  for (const std::string url : urls) {
    const std::string bare = url.substr(0, url.find_last_not_of('/') + 1);
    const auto add_glob = [&](const std::string& base) {
      return std::ranges::count(base, '/') > 2 && finder.add(base, {bare.substr(base.size())});
    };
    // As much of it as exists is no pattern, whatever brackets it has.
    const bool is_found = add_glob(folder_of(bare)) || finder.add(bare + "/", in_folder) ||
                          add_glob(folder_of(bare.substr(0, bare.find_first_of("*?["))));
    if (!is_found)
      fail("nothing on S3 matches {}, and it is no folder with {} in it.", url,
           fmt::join(in_folder, " or "));
  }
  return std::move(finder.found);
}

}  // namespace dlrt::data
