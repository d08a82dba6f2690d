#include "dlrt/shards.h"

#include <algorithm>

#include "images/shard_index.h"
#include "images/tar.h"
#include "streaming/remote_samples.h"

namespace dlrt::data {

struct Shards::Impl {
  size_t local_shard(int64_t index) const {
    require(index >= 0 && index < std::ssize(entries), "there is no sample {}", index);
    return std::ranges::upper_bound(ends, index) - ends.begin();
  }

  std::string read_local(int64_t index) const {
    const std::string& path = paths[local_shard(index)];
    std::string bytes(entries[index].bytes, '\0');
    try {
      InputFile(path).read(entries[index].offset, bytes);
    } catch (const std::runtime_error& error) {
      fail("cannot read {}: {}", path, error.what());
    }
    return bytes;
  }

  std::vector<std::string> paths;
  std::vector<int64_t> ends;
  std::vector<ShardEntry> entries;
};

Shards::Shards(const std::vector<std::filesystem::path>& paths, const StreamOptions& options)
    : impl_(std::make_unique<Impl>()) {
  require(!paths.empty(), "Shards needs at least one file");
  if (are_remote(paths)) {
    stream_from(std::make_shared<RemoteSamples>(find_shards(paths, {"*.tar"}, options.index),
                                                "samples", options));
  } else {
    for (const std::filesystem::path& given : paths) {
      const std::string& path = impl_->paths.emplace_back(std::filesystem::absolute(given));
      try {
        std::ranges::copy(index_samples(path, InputFile(path)), std::back_inserter(impl_->entries));
      } catch (const std::runtime_error& error) {
        fail("cannot read {}: {}", path, error.what());
      }
      impl_->ends.push_back(std::ssize(impl_->entries));
    }
  }
  if (size() == 0)
    fail("{} holds no sample, such as 1.txt and 1.json. Check the pattern.", paths[0].string());
}

Shards::~Shards() = default;

int64_t Shards::size() const {
  return remote() ? remote()->size() : std::ssize(impl_->entries);
}

std::vector<std::string> Shards::locations() const {
  return remote() ? remote()->urls() : impl_->paths;
}

std::string Shards::shard_of(int64_t index) const {
  return remote() ? remote()->url_of(index) : impl_->paths[impl_->local_shard(index)];
}

std::vector<std::vector<Shards::Member>> Shards::members(std::span<const Sample> samples) const {
  gather(samples);
  std::string excerpt;
  std::vector<std::vector<Member>> all(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    if (remote() != nullptr) remote()->read(samples[i].index, excerpt);
    if (remote() == nullptr) excerpt = impl_->read_local(samples[i].index);
    for_each_member(excerpt, [&](TarMember member) {
      if (is_sample_member(member.name))
        all[i].push_back({std::move(member.name), excerpt.substr(member.offset, member.bytes)});
    });
  }
  return all;
}

}  // namespace dlrt::data
