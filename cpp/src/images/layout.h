#pragma once

#include "images/decoder.h"

// Moving pixels between layouts, and into a batch.
namespace dlrt::data {

void split_channels(const Pixels& from, const Planes& to);
/// `to` gets rows of `3 * from.width` bytes.
void join_channels(const Planes& from, uint8_t* to);
/// Fills `to` from that corner of `from`, mirrored as asked.
void copy_window(const Planes& from, int64_t x, int64_t y, bool mirrors_x, bool mirrors_y,
                 const Planes& to);
void apply_tables(const Planes& image, const std::array<Table, 3>& tables);

/// The form of a finished image.
struct Canvas {
  int64_t channels = 3;      ///< With 1, only red is written.
  bool interleaved = false;  ///< Rows, columns, channels; or else channels, rows, columns.
  bool is_float = false;     ///< Each value is `pixel * gain + offset`; or else the uint8 pixel.
  std::array<float, 3> gain{1, 1, 1};
  std::array<float, 3> offset{};
};

/// Writes `image`, through `tables` unless that is null.
void paint(const Planes& image, const std::array<Table, 3>* tables, const Canvas& canvas,
           std::byte* out);
/// On an image of that size that has been painted. Bytes get the pixel that is nearest to the
/// value.
void paint_patch(const Patch& patch, int64_t width, int64_t height, const Canvas& canvas,
                 std::byte* out);

}  // namespace dlrt::data
