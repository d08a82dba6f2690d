#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dlrt/image.h"
#include "dlrt/source.h"

namespace dlrt::data {

/// From a picture of any size to a tensor of one size: a list of operations, and then
/// normalization. Only the part of a JPEG that is used is decoded.
///
/// `train` and `eval` start the list with a crop that `resize`, `scale`, `ratio`, `flip` and
/// `interpolation` describe. Add any of image_ops.h, or functions of your own, to `operations`.
struct ImageTransform {
  /// How to resize.
  using Interpolation = data::Interpolation;
  /// Where pixels become `(pixel / 255 - mean) / std`. On the device, they cross the bus as uint8,
  /// a quarter of the bytes. With `None` they stay uint8.
  enum class Normalize { Host, Device, None };

  /// A random resized crop to `size` x `size`, and a random horizontal flip.
  static ImageTransform train(int64_t size) { return {.height = size, .width = size}; }
  /// Resizes the shorter side to `resize`, and crops `size` x `size` from the centre.
  static ImageTransform eval(int64_t size, int64_t resize) {
    return {.height = size, .width = size, .resize = resize};
  }
  /// Only `operations`, which must give an image of `height` x `width`.
  static ImageTransform of(int64_t height, int64_t width, std::vector<Operation> operations) {
    return {.height = height, .width = width, .crops = false, .operations = std::move(operations)};
  }

  int64_t height = 224;  ///< Of the output, in pixels.
  int64_t width = 224;   ///< Of the output, in pixels.
  /// If set, the shorter side is resized to this and the centre is cropped, as in `eval`. `scale`,
  /// `ratio` and `flip` are then ignored.
  std::optional<int64_t> resize;
  /// The range of the random crop's area, as a fraction of the image's area.
  std::array<double, 2> scale{0.08, 1.0};
  /// The range of the random crop's aspect ratio (width / height).
  std::array<double, 2> ratio{3.0 / 4, 4.0 / 3};
  double flip = 0.5;                                      ///< The probability of a horizontal flip.
  Interpolation interpolation = Interpolation::Bilinear;  ///< The resizing filter.
  std::array<double, 3> mean{0.485, 0.456, 0.406};        ///< Per channel. ImageNet's by default.
  std::array<double, 3> std{0.229, 0.224, 0.225};         ///< Per channel. ImageNet's by default.
  Normalize normalize = Normalize::Host;                  ///< Where `mean` and `std` are applied.
  bool channels_last = false;     ///< Gives batches the channels-last memory format.
  bool exif_orientation = false;  ///< Turns a JPEG upright as its EXIF data says.
  /// Decodes a JPEG at a half, a quarter or an eighth of its size when that leaves enough pixels.
  bool reduced_decode = false;
  bool crops = true;                  ///< Whether the list starts with that of `train` or `eval`.
  std::vector<Operation> operations;  ///< The rest of the list.
  int64_t channels = 3;               ///< Of the output. Make it 1 after `ops::Grayscale`.

  /// Throws `std::invalid_argument` for a value that is out of range.
  void validate() const;
};

/// Options of `ImageFolder` and `ImageShards`.
struct ImageOptions {
  /// How to crop, resize and normalize each image. A DataLoader needs one.
  std::optional<ImageTransform> transform;
  /// Whether a file that cannot be decoded gives a warning, and another sample takes its place.
  bool skip_errors = false;
  int64_t max_pixels = 178'956'970;  ///< A larger image is refused before it is decoded.
  /// Further transforms of the same decoded image, each with draws of its own. `transform` alone
  /// decides `exif_orientation`, and `reduced_decode` then does not apply.
  std::vector<ImageTransform> more_views;
  StreamOptions stream;  ///< For shards on S3.
};

/// Labelled JPEG, PNG, WebP and BMP images, whose format is detected from their content. A sample
/// is an image of shape `[channels, height, width]` for each view, and then an int64 label. Thread
/// safe.
class Images : public Source {
 public:
  ~Images() override;

  std::vector<Field> fields() const final;
  void read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const final;
  void finish(std::vector<at::Tensor>& batch) const final;

  /// A sample with no transform: the whole image as uint8, and its label.
  std::pair<at::Tensor, int64_t> whole(const Sample& sample) const;

  /// One sample's views and its label. Each view has the size that its operations give it.
  std::pair<std::vector<at::Tensor>, int64_t> views(const Sample& sample) const;

  /// The label of sample `index`.
  virtual int64_t label(int64_t index) const = 0;
  /// Where sample `index` comes from, for messages.
  virtual std::string name(int64_t index) const = 0;

 protected:
  /// Throws `std::invalid_argument` if an option is out of range.
  explicit Images(const ImageOptions& options);
  /// Replaces the content of `file` with the encoded bytes of sample `index`.
  virtual void load(int64_t index, std::string& file) const = 0;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// `root/class/…/image`, with the classes, order and labels of torchvision's ImageFolder.
/// Unlike that, it leaves out hidden files and folders, and `__MACOSX`.
class ImageFolder final : public Images {
 public:
  /// Lists the images under `root`, which has one folder per class. A class with no image is an
  /// error, unless `allow_empty` is set.
  explicit ImageFolder(const std::filesystem::path& root, const ImageOptions& options = {},
                       bool allow_empty = false);

  int64_t size() const override { return std::ssize(files_); }
  int64_t label(int64_t index) const override;
  std::string name(int64_t index) const override;  ///< The file's path.
  std::vector<std::string> locations() const override { return {root_}; }
  /// The class names, in the order of their labels.
  const std::vector<std::string>& classes() const { return classes_; }

 private:
  void load(int64_t index, std::string& file) const override;

  std::filesystem::path root_;
  std::vector<std::string> classes_;
  std::vector<int64_t> class_ends_;
  std::vector<std::string> files_;  ///< Within the root.
};

/// WebDataset's tar files, read at random: each sample is `key.jpg` (or `.png`) and `key.cls`,
/// which holds its label as text. A file's index is made once, and kept beside it or in the user's
/// cache.
class ImageShards final : public Images {
 public:
  /// Opens the uncompressed tar files at `paths`, and indexes any that has no index yet. The paths
  /// may instead be `s3://` URLs, as for `Tokens`, of shards that `dlrt index` has been run on.
  explicit ImageShards(const std::vector<std::filesystem::path>& paths,
                       const ImageOptions& options = {});
  ~ImageShards() override;

  int64_t size() const override;
  std::vector<std::string> locations() const override;
  int64_t label(int64_t index) const override;  ///< -1 if the shards have no labels.
  std::string name(int64_t index) const override;

 private:
  struct Shard;

  void load(int64_t index, std::string& file) const override;
  /// Returns one of them that has no labels, if any.
  std::string open_files(const std::vector<std::filesystem::path>& paths, bool skip_errors);
  std::pair<const Shard&, size_t> locate(int64_t index) const;

  std::vector<Shard> shards_;
  std::vector<int64_t> ends_;
};

}  // namespace dlrt::data
