#include <sys/resource.h>

#include <algorithm>

#include "dlrt/images.h"
#include "images/shard_index.h"
#include "images/tar.h"
#include "streaming/remote_samples.h"

namespace dlrt::data {

struct ImageShards::Shard {
  std::filesystem::path path;
  std::shared_ptr<const InputFile> kept_open;
  std::vector<ShardEntry> entries;

  std::shared_ptr<const InputFile> open() const {
    return kept_open ? kept_open : std::make_shared<InputFile>(path);
  }
};

ImageShards::ImageShards(const std::vector<std::filesystem::path>& paths,
                         const ImageOptions& options)
    : Images(options) {
  require(!paths.empty(), "ImageShards needs at least one file");
  std::string unlabelled;
  if (are_remote(paths)) {
    const std::vector<RemoteShard> found = find_shards(paths, {"*.tar"}, options.stream.index);
    stream_from(std::make_shared<RemoteSamples>(found, "images", options.stream));
    for (const RemoteShard& shard : found) {
      const nlohmann::json& table = shard.description["images"];
      LeftOut{table.at("unreadable"), table.at("unlisted")}.report(shard.object.url,
                                                                   options.skip_errors);
      if (table.at("count") > 0 && table.at("has_labels") == false) unlabelled = shard.object.url;
    }
  } else {
    unlabelled = open_files(paths, options.skip_errors);
  }
  if (size() == 0)
    fail("{} holds no .jpg, .jpeg, .png, .webp or .bmp file. Check the pattern.",
         paths[0].string());
  if (!unlabelled.empty()) {
    warn(
        "{} has no labels in .cls files, so its images get the label -1. To pack a folder of "
        "classes with its labels, use `dlrt pack`.",
        unlabelled);
  }
}

std::string ImageShards::open_files(const std::vector<std::filesystem::path>& paths,
                                    bool skip_errors) {
  // Opening a file takes a round trip on a network disk, but descriptors may be few.
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  int64_t count = 0;
  std::string unlabelled;
  for (const std::filesystem::path& path : paths) {
    Shard shard{.path = std::filesystem::absolute(path)};
    LeftOut left_out;
    try {
      const std::shared_ptr<const InputFile> file = shard.open();
      shard.entries = index_shard(shard.path, *file, left_out);
      if (shards_.size() < descriptors.rlim_cur / 8) shard.kept_open = file;
    } catch (const std::runtime_error& error) {
      fail("cannot read {}: {}", path.string(), error.what());
    }
    left_out.report(path.string(), skip_errors);
    if (!shard.entries.empty()) {
      const bool has_labels =
          std::ranges::count(shard.entries, -1, &ShardEntry::label) < std::ssize(shard.entries);
      if (!has_labels) unlabelled = path.string();
    }
    ends_.push_back(count += std::ssize(shard.entries));
    shards_.push_back(std::move(shard));
  }
  return unlabelled;
}

ImageShards::~ImageShards() = default;

std::pair<const ImageShards::Shard&, size_t> ImageShards::locate(int64_t index) const {
  const auto shard = std::ranges::upper_bound(ends_, index) - ends_.begin();
  return {shards_.at(shard), index - (shard == 0 ? 0 : ends_[shard - 1])};
}

int64_t ImageShards::size() const {
  return remote() ? remote()->size() : ends_.back();
}

std::vector<std::string> ImageShards::locations() const {
  if (remote()) return remote()->urls();
  std::vector<std::string> all(shards_.size());
  std::ranges::transform(shards_, all.begin(), &Shard::path);
  return all;
}

int64_t ImageShards::label(int64_t index) const {
  if (remote()) return remote()->entry(index).label;
  const auto [shard, entry] = locate(index);
  return shard.entries.at(entry).label;
}

std::string ImageShards::name(int64_t index) const {
  if (remote())
    return fmt::format("the image near byte {} in {}", remote()->entry(index).offset,
                       remote()->url_of(index));
  const auto [shard, entry] = locate(index);
  const uint64_t offset = shard.entries.at(entry).offset;
  // Names are wanted only for messages, so the index keeps none.
  std::string found = fmt::format("the image at byte {}", offset);
  try {
    for_each_member(*shard.open(), [&](TarMember member) {
      if (member.offset == offset) found = std::move(member.name);
    });
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the offset has to do.
  }
  return fmt::format("{} in {}", found, shard.path.string());
}

void ImageShards::load(int64_t index, std::string& file) const {
  if (remote()) {
    try {
      return remote()->read(index, file);
    } catch (const Error& error) {
      throw Unavailable(error.what());
    }
  }
  const auto [shard, entry] = locate(index);
  const ShardEntry& image = shard.entries[entry];
  if (image.bytes > max_file_bytes) fail("it is larger than the limit of 1 GiB. Shrink it.");
  file.resize(image.bytes);
  shard.open()->read(image.offset, file);
}

}  // namespace dlrt::data
