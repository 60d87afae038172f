/* Compiler-specific spellings of forced inlining, prefetching and the scalar bit operations. */
#pragma once
#include <stdint.h>
#include <string.h>

#ifdef _MSC_VER
#include <intrin.h>
#pragma fp_contract(off) /* contraction is on by default before Visual Studio 2022 */
#define FORCE_INLINE static __forceinline
#define prefetch(p) ((void)(p))
#define prefetch_l2(p) ((void)(p))
FORCE_INLINE int find_lowest_bit(uint32_t x) { unsigned long index; _BitScanForward(&index, x); return index; }
FORCE_INLINE int find_lowest_bit64(uint64_t x) { unsigned long index; _BitScanForward64(&index, x); return index; }
FORCE_INLINE int count_bits(uint32_t x) {
    x -= x >> 1 & 0x55555555u;
    x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
    return ((x + (x >> 4)) & 0x0F0F0F0Fu) * 0x01010101u >> 24;
}
#else
#define FORCE_INLINE static inline __attribute__((always_inline))
#define prefetch(p) __builtin_prefetch(p)
#define prefetch_l2(p) __builtin_prefetch(p, 0, 2)
#define find_lowest_bit(x) __builtin_ctz(x)
#define find_lowest_bit64(x) __builtin_ctzll(x)
#define count_bits(x) __builtin_popcount(x)
/* Kernels are specialized by constant arguments, which are folded only if every `inline` function is inlined. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif

FORCE_INLINE int count_bits64(uint64_t x) { return count_bits((uint32_t)x) + count_bits((uint32_t)(x >> 32)); }
FORCE_INLINE uint32_t float_to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
FORCE_INLINE float bits_to_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
FORCE_INLINE uint32_t read32(const void *p) { uint32_t word; memcpy(&word, p, 4); return word; }
FORCE_INLINE uint64_t read64(const void *p) { uint64_t word; memcpy(&word, p, 8); return word; }

/* IEEE 754 binary16 to binary32. The exponent's bias grows by 112, and the exponent of infinity and NaN by 224. */
FORCE_INLINE float half_to_float(uint16_t bits) {
    uint32_t magnitude = bits & 0x7FFFu, sign = (uint32_t)(bits & 0x8000u) << 16;
    uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00u ? 224u : 112u) << 23);
    uint32_t subnormal = float_to_bits((float)(int32_t)magnitude / (1 << 24));
    return bits_to_float(sign | (magnitude < 0x400u ? subnormal : normal));
}
