#pragma once

#include <array>
#include <cstdio>
#include <string_view>

// clang-format off: it needs <cstdio>.
#include <jpeglib.h>
// clang-format on

#include "images/huffman.h"

namespace dlrt::data {

/// Takes the place of libjpeg's entropy decoder for an ordinary baseline file. libjpeg does all
/// else, so the pixels are the same. A thread keeps one, for its tables and its memory.
class BaselineScan {
 public:
  /// The data is damaged. libjpeg's own decoder knows how to go on.
  struct Damaged {};

  /// After `jpeg_start_decompress`, with the columns that will be output. `data` follows the scan's
  /// header. It changes nothing unless the scan is an ordinary one.
  static void take_over(jpeg_decompress_struct& info, std::string_view data, JDIMENSION left,
                        JDIMENSION columns);

 private:
  bool open(const jpeg_decompress_struct& info, std::string_view data);
  void read_unit(const jpeg_decompress_struct& info, JBLOCKROW* blocks);

  std::array<HuffmanTable, NUM_HUFF_TBLS> dc_tables_;
  std::array<HuffmanTable, NUM_HUFF_TBLS> ac_tables_;
  HuffmanReader reader_;
  std::array<int, MAX_COMPS_IN_SCAN> dc_{};
  size_t units_an_interval_ = 0;
  size_t left_in_interval_ = 0;
  size_t intervals_begun_ = 0;
  JDIMENSION column_ = 0;  ///< These count minimum coded units.
  JDIMENSION first_column_ = 0;
  JDIMENSION end_column_ = 0;
};

}  // namespace dlrt::data
