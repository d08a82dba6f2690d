#include <algorithm>
#include <map>

#include "data/input_file.h"
#include "dlrt/images.h"
#include "images/left_out.h"

namespace dlrt::data {
namespace {

namespace fs = std::filesystem;

struct Listing {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

/// Sorted. Only a symbolic link costs a look at the entry itself, which matters on a network disk.
Listing list_folder(const fs::path& folder) {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename();
    std::error_code broken_link;
    if (is_hidden(name)) continue;
    (entry->is_directory(broken_link) ? listing.folders : listing.files).push_back(std::move(name));
  }
  if (error) fail("cannot list {}: {}. Check the path.", folder.string(), error.message());
  std::ranges::sort(listing.folders);
  std::ranges::sort(listing.files);
  return listing;
}

/// The files of each folder from `relative` down. A link back to a folder above is not followed.
void walk_folders(const fs::path& root, const std::string& relative, std::vector<fs::path> above,
                  std::map<std::string, std::vector<std::string>>& found) {
  const fs::path real = fs::canonical(root / relative);
  if (std::ranges::count(above, real) > 0) return;
  above.push_back(real);
  Listing listing = list_folder(root / relative);
  found[relative] = std::move(listing.files);
  for (const std::string& folder : listing.folders) {
    walk_folders(root, fmt::format("{}/{}", relative, folder), above, found);
  }
}

}  // namespace

ImageFolder::ImageFolder(const fs::path& root, const ImageOptions& options, bool allow_empty)
    : Images(options), root_(fs::absolute(root)) {
  const Listing top = list_folder(root_);
  classes_ = top.folders;
  if (classes_.empty()) {
    fail("{} has no class folders. Put the images in one subfolder per class.", root.string());
  }

  LeftOut left_out;
  std::vector<std::string> empty;
  for (const std::string& name : classes_) {
    // torchvision sorts whole paths of folders, which is not the order of a walk.
    std::map<std::string, std::vector<std::string>> found;
    walk_folders(root_, name, {fs::canonical(root_)}, found);
    const size_t before = files_.size();
    for (const auto& [folder, names] : found) {
      for (const std::string& file : names) {
        const FileKind kind = kind_of(file);
        if (kind == FileKind::Other) continue;
        (kind == FileKind::Readable     ? files_
         : kind == FileKind::Unreadable ? left_out.unreadable
                                        : left_out.unlisted)
            .push_back(fmt::format("{}/{}", folder, file));
      }
    }
    if (files_.size() == before) empty.push_back(name);
    class_ends_.push_back(std::ssize(files_));
  }

  left_out.report(root.string(), options.skip_errors);
  if (!empty.empty() && !allow_empty) {
    fail(
        "these folders in {} hold no image that dlrt reads:{}\n  Each would count as a class and "
        "shift the other classes' labels. Move them away, or pass allow_empty=True.",
        root.string(), indented(empty));
  }
  std::vector<std::string> loose = top.files;
  std::erase_if(loose, [](const std::string& file) { return kind_of(file) == FileKind::Other; });
  if (!loose.empty()) {
    warn("{} image(s) in {} are left out, because they are not in a class folder:{}", loose.size(),
         root.string(), indented(loose));
  }
}

int64_t ImageFolder::label(int64_t index) const {
  return std::ranges::upper_bound(class_ends_, index) - class_ends_.begin();
}

std::string ImageFolder::name(int64_t index) const {
  return root_ / files_.at(index);
}

void ImageFolder::load(int64_t index, std::string& file) const {
  const InputFile input(name(index));
  if (input.size() > max_file_bytes) fail("it is larger than the limit of 1 GiB. Shrink it.");
  file.resize(input.size());
  input.read(0, file);
}

}  // namespace dlrt::data
