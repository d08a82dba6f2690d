#pragma once

// Compiles a function for AVX2 as well, with all that it calls, and picks one when the library is
// loaded. A sanitizer is not yet running then, and would crash.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define DLRT_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define DLRT_VECTORIZED
#endif

// Picks the lanes of two vectors by constant indices. `Indices` is a vector type of as many
// integers.
#ifdef __clang__
#define DLRT_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define DLRT_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif
