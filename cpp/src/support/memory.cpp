#include "support/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#include "support/report.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace dlrt {

void Unmap::operator()(std::byte* data) const {
  munmap(data, bytes);
}

Pages allocate_pages(size_t bytes) {
  bytes = round_up(bytes, block_bytes);
  const size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail("the host is out of memory: {} more bytes are needed", bytes);
  auto* data = static_cast<std::byte*>(mapped);
  if (slack != 0) {
    const auto address = reinterpret_cast<uintptr_t>(mapped);
    const size_t lead = round_up(address, huge_page_bytes) - address;
    if (lead != 0) munmap(data, lead);
    data += lead;
    munmap(data + bytes, slack - lead);
    madvise(data, bytes, MADV_HUGEPAGE);
  }
  return Pages(data, Unmap{bytes});
}

void stream_copy(std::byte* to, const std::byte* from, size_t bytes) {
#ifdef __SSE2__
  constexpr size_t line = 64;
  if (bytes >= 16 * block_bytes) {
    const auto address = reinterpret_cast<uintptr_t>(to);
    const size_t lead = round_up(address, line) - address;
    std::memcpy(to, from, lead);
    to += lead;
    from += lead;
    bytes -= lead;
    // Two streams at once keep more reads in flight than one does. Prefetching carries them over
    // page boundaries, where the processor's own stops.
    const size_t half = bytes / (2 * line) * line;
    for (size_t done = 0; done < half; done += line) {
      for (const size_t at : {done, half + done}) {
        const auto* source = reinterpret_cast<const __m128i*>(from + at);
        auto* target = reinterpret_cast<__m128i*>(to + at);
        __builtin_prefetch(from + at + 8 * line);
        for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
      }
    }
    to += 2 * half;
    from += 2 * half;
    bytes -= 2 * half;
    _mm_sfence();
  }
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace dlrt
