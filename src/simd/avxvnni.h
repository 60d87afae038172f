/* AVX2 with AVX-VNNI, as in Intel's client processors since Alder Lake. Only the dot product differs from avx2.h. */
#include <immintrin.h>
#include "compiler.h"

enum { CODE_MAX = 127, CODE_BIAS = 128, HAS_INT16_SUMS = 0 };
#if defined(__GNUC__) && !defined(__clang__)
/* See ACCUMULATE in avx2.h. Without {vex}, the assembler would choose the encoding of AVX-512. */
FORCE_INLINE __m256i i_half_dot(__m256i total, __m256i x, __m256i p) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(x), "x"(p));
    return total;
}
#else
#define i_half_dot _mm256_dpbusd_avx_epi32
#endif
#define i_widen_sums(sums) (sums)

#define HAS_DOT_INSTRUCTION
#include "avx2.h"
