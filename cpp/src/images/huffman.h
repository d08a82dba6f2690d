#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

// The entropy decoding of a baseline JPEG, which takes most of libjpeg's time. Most of that goes
// on blocks above or beside a crop, whose values are not needed, and here those are only skipped.
namespace dlrt::data {

/// One of a JPEG's Huffman tables, for lookups by a stream's next bits.
class HuffmanTable {
 public:
  static constexpr int peeked_bits = 11;

  /// `counts[n]` codes have n bits. Returns false for a table that no encoder would write.
  bool build(const uint8_t* counts, const uint8_t* symbols, bool is_dc);

  struct Symbol {
    uint8_t bits = 0;     ///< Of its code and its value. In a lookup, 0 stands for a longer code.
    uint8_t advance = 0;  ///< Places in the block. 64 ends it.
    uint8_t size = 0;     ///< The bits of its value.
    uint8_t unused = 0;
  };
  /// As many whole codes as the peeked bits hold, up to the end of a block.
  struct Skip {
    uint8_t bits = 0;
    uint8_t advance = 0;
    uint8_t before_last = 0;  ///< The advance without the last of them.
    uint8_t unused = 0;
  };

  /// By the codes that are too long for `symbols_`. No code has those bits if the result's are 0.
  Symbol long_symbol(uint64_t window) const;

  std::array<Symbol, 1 << peeked_bits> symbols_by_bits;
  std::array<Skip, 1 << peeked_bits> skips_by_bits;

 private:
  std::array<uint32_t, 17> ends_{};    ///< By length: the first code that is longer, in 16 bits.
  std::array<int32_t, 17> offsets_{};  ///< By length: from a code to its place in `in_order_`.
  std::array<Symbol, 256> in_order_;
  std::array<uint8_t, 16 + 256 + 1> source_{};  ///< What it was built from.
};

/// One scan's bits.
class HuffmanReader {
 public:
  /// Takes what follows the scan's header. Returns false unless that is `intervals` runs of data
  /// between the right restart markers, and then the end of the image.
  bool open(std::string_view scan, size_t intervals);
  void start_interval(size_t number);

  /// Adds to `dc`. With a `block`, which must be zeros, it stores the coefficients in natural
  /// order. Returns false for damaged data.
  bool read_block(const HuffmanTable& dc_table, const HuffmanTable& ac_table, int& dc,
                  int16_t* block);

 private:
  std::vector<uint8_t> bytes_;  ///< Without markers or stuffing, and with zeros at the end.
  std::vector<size_t> starts_;  ///< Of each interval, and then the end.
  size_t position_ = 0;         ///< In bits.
  size_t end_ = 0;
};

}  // namespace dlrt::data
