#include "images/huffman.h"

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "support/vectorize.h"

namespace dlrt::data {
namespace {

constexpr int peek_shift = 64 - HuffmanTable::peeked_bits;
constexpr int block_size = 64;
/// More than a block can take, so that the end of the data is checked only after each.
constexpr size_t spare_bytes = 4 * block_size + 32;

/// A coefficient's place in its block, by its place along the zigzag.
constexpr auto natural_order = [] {
  std::array<uint8_t, block_size> order{};
  size_t next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      const int row = diagonal % 2 == 1 ? i : diagonal - i;
      if (row < 8 && diagonal - row < 8) order[next++] = 8 * row + diagonal - row;
    }
  }
  return order;
}();

/// The stream's next bits, from the top down. A refill gives at least 56, enough for two symbols.
class BitWindow {
 public:
  BitWindow(const uint8_t* bytes, size_t position) : next_(bytes + position / 8) {
    refill();
    drop(position % 8);
  }

  void refill() {
    uint64_t word = 0;
    std::memcpy(&word, next_, sizeof(word));
    bits |= be64toh(word) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56;
  }
  void drop(unsigned count) {
    bits <<= count;
    count_ -= count;
  }
  size_t position(const uint8_t* bytes) const { return 8 * (next_ - bytes) - count_; }

  uint64_t bits = 0;

 private:
  const uint8_t* next_;
  unsigned count_ = 0;
};

HuffmanTable::Symbol next_symbol(const HuffmanTable& table, uint64_t window) {
  const HuffmanTable::Symbol symbol = table.symbols_by_bits[window >> peek_shift];
  if (symbol.bits == 0) [[unlikely]]
    return table.long_symbol(window);
  return symbol;
}

/// A value whose first bit is 0 is negative.
int value_of(HuffmanTable::Symbol symbol, uint64_t window) {
  const int mask = (1 << symbol.size) - 1;
  const int raw = static_cast<int>(window >> (64 - symbol.bits)) & mask;
  return raw - (raw <= mask / 2 ? mask : 0);
}

bool read_coefficients(const HuffmanTable& table, BitWindow& window, int16_t* block) {
  int place = 0;
  while (true) {
    window.refill();
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const HuffmanTable::Symbol symbol = next_symbol(table, window.bits);
      if (symbol.bits == 0) [[unlikely]]
        return false;
      const int value = value_of(symbol, window.bits);
      window.drop(symbol.bits);
      place += symbol.advance;
      if (place >= block_size) return symbol.size == 0;
      block[natural_order[place]] = static_cast<int16_t>(value);
      if (place == block_size - 1) return true;
    }
  }
}

bool skip_coefficients(const HuffmanTable& table, BitWindow& window) {
  int place = 0;
  while (true) {
    window.refill();
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      HuffmanTable::Skip skip = table.skips_by_bits[window.bits >> peek_shift];
      // A full block has no code at its end, and the next belongs to another table.
      if (place + skip.before_last >= block_size - 1) [[unlikely]] {
        const HuffmanTable::Symbol symbol = next_symbol(table, window.bits);
        if (symbol.bits == 0) return false;
        skip = {symbol.bits, symbol.advance};
      }
      window.drop(skip.bits);
      place += skip.advance;
      if (place >= block_size - 1) return true;
    }
  }
}

}  // namespace

bool HuffmanTable::build(const uint8_t* counts, const uint8_t* symbols, bool is_dc) {
  decltype(source_) source{};
  std::copy_n(symbols, 256, std::copy_n(counts + 1, 16, source.begin()));
  source.back() = 1;
  if (source == source_) return true;  // Many files have the standard's tables.
  source_ = {};

  symbols_by_bits = {};
  uint32_t code = 0;  // In 16 bits.
  int index = 0;
  for (int length = 1; length <= 16; ++length) {
    offsets_[length] = index - static_cast<int32_t>(code >> (16 - length));
    for (int i = 0; i < counts[length]; ++i, ++index) {
      const uint32_t next = code + (1U << (16 - length));
      if (index == 256 || next > 1U << 16) return false;
      const int run = symbols[index] >> 4;
      const int size = symbols[index] & 15;
      if (size > 11 || (is_dc && run > 0)) return false;
      const int advance = size == 0 && run < 15 ? block_size : run + 1;
      in_order_[index] = {static_cast<uint8_t>(length + size), static_cast<uint8_t>(advance),
                          static_cast<uint8_t>(size)};
      if (length <= peeked_bits)
        std::fill_n(&symbols_by_bits[code >> (16 - peeked_bits)], 1 << (peeked_bits - length),
                    in_order_[index]);
      code = next;
    }
    ends_[length] = code;
  }

  for (size_t start = 0; start < skips_by_bits.size() && !is_dc; ++start) {
    Skip skip{.before_last = block_size};  // That sends a long code to `next_symbol`.
    while (skip.bits < peeked_bits && skip.advance < block_size) {
      const Symbol symbol = symbols_by_bits[(start << skip.bits) % skips_by_bits.size()];
      if (symbol.bits == 0 || skip.bits + symbol.bits - symbol.size > peeked_bits) break;
      skip = {static_cast<uint8_t>(skip.bits + symbol.bits),
              static_cast<uint8_t>(skip.advance + symbol.advance), skip.advance};
    }
    skips_by_bits[start] = skip;
  }
  source_ = source;
  return true;
}

HuffmanTable::Symbol HuffmanTable::long_symbol(uint64_t window) const {
  const auto code = static_cast<uint32_t>(window >> 48);
  for (int length = peeked_bits + 1; length <= 16; ++length) {
    if (code < ends_[length])
      return in_order_[offsets_[length] + static_cast<int32_t>(code >> (16 - length))];
  }
  return {};
}

bool HuffmanReader::open(std::string_view scan, size_t intervals) {
  constexpr uint8_t first_restart = 0xd0;
  constexpr uint8_t end_of_image = 0xd9;
  if (bytes_.size() < scan.size() + spare_bytes) bytes_.resize(scan.size() + spare_bytes);
  starts_.assign(1, 0);
  for (size_t size = 0;;) {
    const size_t length = scan.find('\xff');
    if (length == std::string_view::npos || length + 1 == scan.size()) return false;
    std::memcpy(&bytes_[size], scan.data(), length + 1);
    const auto marker = static_cast<uint8_t>(scan[length + 1]);
    scan.remove_prefix(length + 2);
    size += marker == 0 ? length + 1 : length;
    if (marker == 0) continue;
    starts_.push_back(size);
    if (marker == end_of_image) {
      std::fill_n(&bytes_[size], spare_bytes, 0);
      return starts_.size() == intervals + 1;
    }
    if (marker != first_restart + (starts_.size() - 2) % 8) return false;
  }
}

void HuffmanReader::start_interval(size_t number) {
  position_ = 8 * starts_.at(number);
  end_ = 8 * starts_.at(number + 1);
}

DLRT_VECTORIZED bool HuffmanReader::read_block(const HuffmanTable& dc_table,
                                               const HuffmanTable& ac_table, int& dc,
                                               int16_t* block) {
  BitWindow window(bytes_.data(), position_);
  const HuffmanTable::Symbol symbol = next_symbol(dc_table, window.bits);
  if (symbol.bits == 0) return false;
  dc = static_cast<int16_t>(dc + value_of(symbol, window.bits));
  window.drop(symbol.bits);
  if (block != nullptr) block[0] = static_cast<int16_t>(dc);
  const bool is_sound = block != nullptr ? read_coefficients(ac_table, window, block)
                                         : skip_coefficients(ac_table, window);
  position_ = window.position(bytes_.data());
  return is_sound && position_ <= end_;
}

}  // namespace dlrt::data
