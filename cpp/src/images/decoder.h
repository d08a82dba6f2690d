#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "dlrt/error.h"
#include "dlrt/image.h"

namespace dlrt::data {

/// An image could not be downloaded. That is no fault of the image's, and is never skipped.
struct Unavailable : Error {
  using Error::Error;
};

/// Rows of RGB bytes.
struct Pixels {
  const uint8_t* data = nullptr;
  int64_t stride = 0;
};

/// One image file, with its header read. It gives the RGB that Pillow would, but scales 16-bit
/// gray. Its `Error`s say what is wrong, and leave the file for the caller to name.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  virtual int64_t width() const = 0;
  virtual int64_t height() const = 0;
  virtual int orientation() const { return 1; }  ///< EXIF's: 1 is upright, up to 8.
  /// Shrinks the image by as much as it can cheaply, up to `most`, and returns that factor.
  virtual int reduce(double /*most*/) { return 1; }
  /// Only once. The result starts at the region's corner, and lies in `buffer`.
  virtual Pixels decode(const Region& region, std::vector<uint8_t>& buffer) = 0;
};

/// `file` must outlive the result.
std::unique_ptr<Decoder> open_jpeg(std::string_view file);
std::unique_ptr<Decoder> open_png(std::string_view file);
std::unique_ptr<Decoder> open_webp(std::string_view file);
std::unique_ptr<Decoder> open_bmp(std::string_view file);

/// Picks the decoder by the file's content. With `upright`, EXIF's orientation is undone.
std::unique_ptr<Decoder> open_image(std::string_view file, int64_t max_pixels, bool upright);

/// What a file's name suggests.
enum class FileKind {
  Readable,    ///< JPEG, PNG, WebP or BMP.
  Unreadable,  ///< A format that torchvision's ImageFolder would take.
  Unlisted,    ///< An image that torchvision leaves out too.
  Other,
};
FileKind kind_of(std::string_view name);
/// What follows its last dot, in lower case.
std::string extension_of(std::string_view name);

/// Whether a file or folder is a system's litter.
inline bool is_hidden(std::string_view name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir";
}

/// An image file is read whole, so a larger one is refused.
constexpr uint64_t max_file_bytes = uint64_t{1} << 30;

}  // namespace dlrt::data
