#pragma once

// Compiles a function for AVX2 as well, with all that it calls, and picks one when the library is
// loaded. A sanitizer is not yet running then, and would crash.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define DLRT_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define DLRT_VECTORIZED
#endif
