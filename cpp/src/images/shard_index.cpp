#include "images/shard_index.h"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "images/tar.h"
#include "support/hash.h"

namespace dlrt::data {
namespace {

int64_t read_label(const InputFile& shard, const TarMember& member) {
  std::string text(std::min<uint64_t>(member.bytes, 64), '\0');
  shard.read(member.offset, text);
  constexpr std::string_view blank = " \t\r\n";
  const size_t begin = text.find_first_not_of(blank, text.starts_with("\xef\xbb\xbf") ? 3 : 0);
  const char* end = text.data() + (text.find_last_not_of(blank) + 1);
  int64_t label = -1;
  const auto parsed = std::from_chars(
      std::min<const char*>(text.data() + std::min(begin, text.size()), end), end, label);
  if (parsed.ec != std::errc() || parsed.ptr != end || member.bytes > text.size()) {
    fail("{} contains {:?}, but must contain an integer class label.", member.name, text);
  }
  return label;
}

std::string without_extension(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

/// WebDataset's key ends at the first dot of the file's own name.
std::string webdataset_key(const std::string& name) {
  return name.substr(0, name.find('.', name.rfind('/') + 1));
}

void check_usable(const TarMember& member) {
  if (member.form != TarMember::Form::Plain)
    fail("{} is a link or a sparse file. Make the archive with tar --dereference.", member.name);
}

struct ShardListing {
  std::vector<TarMember> images;
  std::vector<TarMember> labels;
};

ShardListing list_shard(const InputFile& shard, LeftOut& left_out) {
  ShardListing listing;
  std::unordered_map<std::string, TarMember> members;
  for_each_member(shard, [&](TarMember member) {
    if (const auto earlier = members.find(member.target);
        member.form == TarMember::Form::HardLink && earlier != members.end()) {
      member = {member.name, earlier->second.offset, earlier->second.bytes, earlier->second.form};
    }
    members.insert_or_assign(member.name, member);
    if (is_in_hidden_place(member.name)) return;
    const FileKind kind = kind_of(member.name);
    if (kind == FileKind::Readable) listing.images.push_back(member);
    if (kind == FileKind::Unreadable) left_out.unreadable.push_back(member.name);
    if (kind == FileKind::Unlisted) left_out.unlisted.push_back(member.name);
    if (extension_of(member.name) == "cls") listing.labels.push_back(member);
  });
  return listing;
}

/// The members of one key, which may be several samples.
struct KeyedMembers {
  std::vector<const TarMember*> images;
  std::vector<const TarMember*> labels;
};

/// The label of each of its images, in order.
std::vector<const TarMember*> pair_labels(const KeyedMembers& members) {
  const auto& [images, labels] = members;
  if (images.size() == labels.size()) return labels;
  const auto has_one_name = [](const std::vector<const TarMember*>& list) {
    return std::ranges::all_of(list,
                               [&](const TarMember* each) { return each->name == list[0]->name; });
  };
  // A label that was appended to the archive replaces the earlier one, as in tar itself.
  if (images.size() == 1 && has_one_name(labels)) return {labels.back()};
  if (images.size() == 1)
    fail("{} and {} belong to the same sample, but a sample can have only one label.",
         labels[0]->name, labels[1]->name);
  if (!has_one_name(images))
    fail("{} and {} belong to the same sample, but a sample can have only one image.",
         images[0]->name, images[1]->name);
  fail("{} appears {} times, but {} appears {} time(s). Give each image exactly one label.",
       images[0]->name, images.size(), labels[0]->name, labels.size());
}

/// Beside the shard, where other hosts find it too; and for a read-only disk, the user's cache.
std::vector<std::filesystem::path> index_places(const std::filesystem::path& shard,
                                                std::string_view kind) {
  std::vector<std::filesystem::path> places{
      shard.parent_path() / fmt::format(".{}.dlrt-{}", shard.filename().string(), kind)};
  const std::string name = fmt::format("dlrt/{}.{}", hash_of(shard.native()), kind);
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache != nullptr && *cache == '/') {
    places.push_back(std::filesystem::path(cache) / name);
  } else if (const char* home = std::getenv("HOME"); home != nullptr && *home == '/') {
    places.push_back(std::filesystem::path(home) / ".cache" / name);
  }
  return places;
}

/// An index file is this line, and then the entries.
std::string index_heading(const InputFile& shard, std::span<const ShardEntry> entries) {
  return fmt::format("dlrt-index 2 {} {} {}", shard.size(), shard.modified_nanoseconds(),
                     hash_of(std::as_bytes(entries)));
}

std::optional<std::vector<ShardEntry>> stored_index(const std::filesystem::path& place,
                                                    const InputFile& shard) {
  std::error_code missing;
  const uintmax_t bytes = std::filesystem::file_size(place, missing);
  std::ifstream file(place, std::ios::binary);
  std::string heading;
  if (missing || bytes > shard.size() || !std::getline(file, heading) || heading.size() >= bytes) {
    return std::nullopt;
  }
  std::vector<ShardEntry> entries((bytes - heading.size() - 1) / sizeof(ShardEntry));
  file.read(reinterpret_cast<char*>(entries.data()), std::ssize(std::as_bytes(std::span(entries))));
  return heading == index_heading(shard, entries) ? std::optional(entries) : std::nullopt;
}

/// Ranks that race write the same bytes, and a reader that comes between finds a wrong checksum.
bool store_index(const std::filesystem::path& place, const InputFile& shard,
                 std::span<const ShardEntry> entries) {
  std::error_code ignored;
  std::filesystem::create_directories(place.parent_path(), ignored);
  std::ofstream file(place, std::ios::binary);
  file << index_heading(shard, entries) << '\n';
  file.write(reinterpret_cast<const char*>(entries.data()), std::ssize(std::as_bytes(entries)));
  file.close();
  return file.good();
}

std::vector<ShardEntry> stored_or_scanned(const std::vector<std::filesystem::path>& places,
                                          const InputFile& shard, const auto& scan) {
  for (const auto& place : places) {
    if (auto entries = stored_index(place, shard)) return *std::move(entries);
  }
  bool may_store = true;
  std::vector<ShardEntry> entries = scan(may_store);
  for (const auto& place : places) {
    if (!may_store || store_index(place, shard, entries)) break;
  }
  return entries;
}

}  // namespace

bool is_in_hidden_place(const std::filesystem::path& name) {
  return std::ranges::any_of(name, [](const std::filesystem::path& part) {
    return part != "." && part != ".." && is_hidden(part.native());
  });
}

std::vector<ShardEntry> scan_images(const InputFile& shard, LeftOut& left_out) {
  const ShardListing listing = list_shard(shard, left_out);
  // People also end a key at the last dot, so a pair that matches that way goes first.
  std::unordered_set<std::string> image_stems;
  std::unordered_set<std::string> label_stems;
  for (const TarMember& image : listing.images) image_stems.insert(without_extension(image.name));
  for (const TarMember& label : listing.labels) label_stems.insert(without_extension(label.name));
  const auto key_of = [&](const TarMember& member) {
    const std::string stem = without_extension(member.name);
    return image_stems.contains(stem) && label_stems.contains(stem) ? stem
                                                                    : webdataset_key(member.name);
  };
  std::map<std::string, KeyedMembers> by_key;
  for (const TarMember& image : listing.images) by_key[key_of(image)].images.push_back(&image);
  for (const TarMember& label : listing.labels) by_key[key_of(label)].labels.push_back(&label);

  std::unordered_map<const TarMember*, const TarMember*> label_of;
  for (const auto& [key, members] : by_key) {
    if (members.images.empty() || members.labels.empty()) continue;
    const std::vector<const TarMember*> labels = pair_labels(members);
    for (size_t i = 0; i < labels.size(); ++i) label_of[members.images[i]] = labels[i];
  }
  std::vector<ShardEntry> entries;
  for (const TarMember& image : listing.images) {
    const auto label = label_of.find(&image);
    if (label == label_of.end() && !label_of.empty())
      fail("{} has no .cls file, but other images do. Give it one, or remove it.", image.name);
    const bool has_label = label != label_of.end();
    check_usable(image);
    if (has_label) check_usable(*label->second);
    entries.push_back(
        {image.offset, image.bytes, has_label ? read_label(shard, *label->second) : -1});
  }
  return entries;
}

std::vector<ShardEntry> scan_samples(const InputFile& shard) {
  std::vector<ShardEntry> entries;
  std::string key;
  std::unordered_set<std::string> names;                     // Of the last sample.
  std::unordered_map<std::string, std::string> first_names;  // By key.
  uint64_t end = 0;
  for_each_member(shard, [&](const TarMember& member) {
    const uint64_t start = round_up(std::exchange(end, member.offset + member.bytes), 512);
    if (!is_sample_member(member.name)) return;
    check_usable(member);
    if (webdataset_key(member.name) != key || names.contains(member.name)) {
      key = webdataset_key(member.name);
      const std::string& first = first_names.try_emplace(key, member.name).first->second;
      if (first != member.name)
        fail(
            "{} and {} are one sample, but are not next to each other. Make the archive with tar "
            "--sort=name.",
            first, member.name);
      entries.push_back({start});
      names.clear();
    }
    names.insert(member.name);
    entries.back().bytes = end - entries.back().offset;
  });
  return entries;
}

bool is_sample_member(const std::string& name) {
  return !is_in_hidden_place(name) && webdataset_key(name) != name;
}

std::vector<ShardEntry> index_shard(const std::filesystem::path& path, const InputFile& shard,
                                    LeftOut& left_out) {
  return stored_or_scanned(index_places(path, "index"), shard, [&](bool& may_store) {
    std::vector<ShardEntry> entries = scan_images(shard, left_out);
    may_store = left_out.unreadable.empty() && left_out.unlisted.empty();
    return entries;
  });
}

std::vector<ShardEntry> index_samples(const std::filesystem::path& path, const InputFile& shard) {
  return stored_or_scanned(index_places(path, "samples"), shard,
                           [&](bool&) { return scan_samples(shard); });
}

}  // namespace dlrt::data
