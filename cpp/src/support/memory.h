#pragma once

#include <cstddef>
#include <memory>

namespace dlrt {

/// The alignment that direct I/O needs of addresses, offsets and lengths.
constexpr size_t block_bytes = 4096;
constexpr size_t huge_page_bytes = size_t{2} << 20;

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

struct Unmap {
  size_t bytes = 0;
  void operator()(std::byte* data) const;
};
using Pages = std::unique_ptr<std::byte, Unmap>;

/// Zeroed, block-aligned memory, in huge pages where it is large enough: their first touch is
/// several times cheaper, and so is pinning them for direct I/O.
Pages allocate_pages(size_t bytes);

/// `memcpy` for data that will not be read soon. It bypasses the cache, which saves reading
/// the destination first and leaves the training step's data where it is.
void stream_copy(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace dlrt
