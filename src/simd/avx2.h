/* AVX2 with FMA and F16C. lanes.pxd documents each wrapper. */
#include <immintrin.h>
#include "compiler.h"

enum { LANES = 8, D_LANES = 4, TILE_VECTORS = 2, TILE_QUERIES = 4 };
typedef __m256 f32v;
typedef __m256i i32v;
typedef __m256d f64v;

#define f_load _mm256_loadu_ps
#define f_store _mm256_storeu_ps
#define f_broadcast _mm256_set1_ps
#define f_add _mm256_add_ps
#define f_sub _mm256_sub_ps
#define f_mul _mm256_mul_ps
#define f_div _mm256_div_ps
#define f_fma _mm256_fmadd_ps
#define f_min _mm256_min_ps
#define f_max _mm256_max_ps
#define f_sqrt _mm256_sqrt_ps
#define f_from_bits _mm256_castsi256_ps
#define f_to_bits _mm256_castps_si256
#define f_round _mm256_cvtps_epi32
FORCE_INLINE f32v f_abs(f32v a) { return _mm256_andnot_ps(f_broadcast(-0.0f), a); }
FORCE_INLINE uint32_t f_le(f32v a, f32v b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ)); }
FORCE_INLINE f32v f_select_le(f32v a, f32v b, f32v if_true, f32v if_false) {
    return _mm256_blendv_ps(if_false, if_true, _mm256_cmp_ps(a, b, _CMP_LE_OQ));
}
FORCE_INLINE float f_reduce_add(f32v a) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}
FORCE_INLINE f32v add_adjacent_lanes(f32v a, f32v b) {
    return f_add(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
}
FORCE_INLINE f32v f_reduce_add_each(const f32v *a) {
    f32v first = add_adjacent_lanes(add_adjacent_lanes(a[0], a[1]), add_adjacent_lanes(a[2], a[3]));
    f32v second = add_adjacent_lanes(add_adjacent_lanes(a[4], a[5]), add_adjacent_lanes(a[6], a[7]));
    return f_add(_mm256_blend_ps(first, second, 0xF0), _mm256_permute2f128_ps(first, second, 0x21));
}
FORCE_INLINE float f_reduce_max(f32v a) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}
FORCE_INLINE f32v f_swap_lanes(f32v a, int bit) {
    return _mm256_permutevar8x32_ps(
        a, _mm256_xor_si256(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(bit)));
}
FORCE_INLINE void transpose_words(const float *source, size_t source_stride, float *target, size_t target_stride) {
    /* Loading the halves of a vector from two rows leaves only 4 x 4 transpositions, which stay within a half. */
    for (int column = 0; column < 8; column += 4) {
        f32v rows[4];
        for (int i = 0; i < 4; i++) {
            const float *row = source + i * source_stride + column;
            rows[i] = _mm256_set_m128(_mm_loadu_ps(row + 4 * source_stride), _mm_loadu_ps(row));
        }
        f32v low01 = _mm256_unpacklo_ps(rows[0], rows[1]), high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
        f32v low23 = _mm256_unpacklo_ps(rows[2], rows[3]), high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(target + column * target_stride, _mm256_shuffle_ps(low01, low23, 0x44));
        _mm256_storeu_ps(target + (column + 1) * target_stride, _mm256_shuffle_ps(low01, low23, 0xEE));
        _mm256_storeu_ps(target + (column + 2) * target_stride, _mm256_shuffle_ps(high01, high23, 0x44));
        _mm256_storeu_ps(target + (column + 3) * target_stride, _mm256_shuffle_ps(high01, high23, 0xEE));
    }
}
FORCE_INLINE f32v f_from_doubles(f64v a, f64v b) { return _mm256_set_m128(_mm256_cvtpd_ps(b), _mm256_cvtpd_ps(a)); }

#define i_broadcast _mm256_set1_epi32
#define i_add _mm256_add_epi32
#define i_and _mm256_and_si256
#define i_min_int16 _mm256_min_epi16
#define i_shift_left _mm256_slli_epi32
#define i_min _mm256_min_epu32
#define i_max _mm256_max_epi32
#define i_to_float _mm256_cvtepi32_ps
FORCE_INLINE i32v i_load(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }
FORCE_INLINE void i_store(void *p, i32v a) { _mm256_storeu_si256((__m256i *)p, a); }
FORCE_INLINE void i_store_bytes(void *p, i32v a) {
    a = _mm256_shuffle_epi8(a, i_broadcast(0x0C080400));
    _mm_storel_epi64((__m128i *)p, _mm_unpacklo_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1)));
}
FORCE_INLINE uint32_t i_reduce_add(i32v a) {
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}
FORCE_INLINE uint32_t i_reduce_min(i32v a) {
    __m128i half = _mm_min_epu32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
    half = _mm_min_epu32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_min_epu32(half, _mm_shuffle_epi32(half, 0xB1)));
}
FORCE_INLINE i32v i_xor3(i32v a, i32v b, i32v c) { return _mm256_xor_si256(_mm256_xor_si256(a, b), c); }
FORCE_INLINE i32v i_majority(i32v a, i32v b, i32v parity) {
    return _mm256_or_si256(i_and(a, b), _mm256_andnot_si256(parity, _mm256_xor_si256(a, b)));
}
FORCE_INLINE i32v i_count_less(i32v total, i32v a, i32v b) { return _mm256_sub_epi32(total, _mm256_cmpgt_epi32(b, a)); }
FORCE_INLINE i32v i_load_int8(const void *p) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p)); }
FORCE_INLINE i32v i_add_mulhrs(i32v total, i32v a, i32v b) {
    return _mm256_add_epi16(total, _mm256_mulhrs_epi16(a, b));
}

/* For each mask, the indices of its set bits, packed as nibbles. A table, because pext is microcoded before Zen 3. */
#define POPCOUNT8(m) (((m) * 0x08040201u >> 3 & 0x11111111u) * 0x11111111u >> 28)
#define LANE_NIBBLE(m, i) (((m) >> i & 1u) * i << 4 * POPCOUNT8((m) & ((1u << i) - 1)))
#define COMPRESS_ENTRY(m) \
    LANE_NIBBLE(m, 1) | LANE_NIBBLE(m, 2) | LANE_NIBBLE(m, 3) | LANE_NIBBLE(m, 4) | \
    LANE_NIBBLE(m, 5) | LANE_NIBBLE(m, 6) | LANE_NIBBLE(m, 7)
#define COMPRESS_4(m) COMPRESS_ENTRY(m), COMPRESS_ENTRY(m + 1), COMPRESS_ENTRY(m + 2), COMPRESS_ENTRY(m + 3)
#define COMPRESS_16(m) COMPRESS_4(m), COMPRESS_4(m + 4), COMPRESS_4(m + 8), COMPRESS_4(m + 12)
#define COMPRESS_64(m) COMPRESS_16(m), COMPRESS_16(m + 16), COMPRESS_16(m + 32), COMPRESS_16(m + 48)
static const uint32_t COMPRESS_TABLE[256] = {COMPRESS_64(0u), COMPRESS_64(64u), COMPRESS_64(128u), COMPRESS_64(192u)};
FORCE_INLINE void i_compress_store(void *p, i32v a, uint32_t mask) {
    i32v indices = _mm256_srlv_epi32(i_broadcast(COMPRESS_TABLE[mask]), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    i_store(p, _mm256_permutevar8x32_epi32(a, indices));
}

/* With the intrinsics, gcc 12 copies every accumulator in each loop iteration, and spills some. */
#if defined(__GNUC__) && !defined(__clang__)
#define ACCUMULATE(instruction, intrinsic, total, a) __asm__(instruction " %1, %0, %0" : "+x"(total) : "x"(a))
#else
#define ACCUMULATE(instruction, intrinsic, total, a) total = intrinsic(total, a)
#endif
FORCE_INLINE i32v i_dot_int16(i32v total, i32v a, i32v b) {
    ACCUMULATE("vpaddd", i_add, total, _mm256_madd_epi16(a, b));
    return total;
}
#ifndef HAS_DOT_INSTRUCTION
/* With these codes, the sum of two products never saturates in vpmaddubsw: 2 * 180 * 90 < 2**15. */
enum { CODE_MAX = 90, CODE_BIAS = 90, HAS_INT16_SUMS = 1 };
FORCE_INLINE i32v i_half_dot(i32v sums, i32v x, i32v p) {
    ACCUMULATE("vpaddw", _mm256_add_epi16, sums, _mm256_maddubs_epi16(x, p));
    return sums;
}
FORCE_INLINE i32v i_widen_sums(i32v sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }
#endif
FORCE_INLINE i32v i_dot(i32v sums, i32v x, i32v y, i32v p, i32v q) { return i_half_dot(i_half_dot(sums, x, p), y, q); }
#define SAD_SLOT(lane) ((lane) / 4 * 2 + (lane) % 2 + (lane) / 2 % 2 * 4)
FORCE_INLINE i32v i_sad(i32v total, i32v x, i32v y, const void *q) {
    i32v query = _mm256_set1_epi64x(read64(q));
    ACCUMULATE("vpaddd", i_add, total, _mm256_packus_epi32(_mm256_sad_epu8(x, query), _mm256_sad_epu8(y, query)));
    return total;
}

#define d_load _mm256_loadu_pd
#define d_store _mm256_storeu_pd
#define d_broadcast _mm256_set1_pd
#define d_add _mm256_add_pd
#define d_sub _mm256_sub_pd
#define d_mul _mm256_mul_pd
#define d_min _mm256_min_pd
#define d_max _mm256_max_pd
#define d_sqrt _mm256_sqrt_pd
FORCE_INLINE f64v d_abs(f64v a) { return _mm256_andnot_pd(d_broadcast(-0.0), a); }
FORCE_INLINE f64v d_sub_via_fma(f64v a, f64v b) { return _mm256_fmsub_pd(a, d_broadcast(1), b); }
FORCE_INLINE f64v d_load_floats(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
FORCE_INLINE f64v d_load_halves(const void *p) { return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64(p))); }
FORCE_INLINE f64v d_and(f64v a, const void *mask) { return _mm256_and_pd(a, d_load((const double *)mask)); }
FORCE_INLINE uint32_t d_le(f64v a, f64v b) { return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LE_OQ)); }
FORCE_INLINE f64v d_replace_nan(f64v a, f64v b) { return _mm256_blendv_pd(a, b, _mm256_cmp_pd(a, a, _CMP_UNORD_Q)); }
FORCE_INLINE f64v d_not_equal(f64v a, f64v b) {
    return _mm256_and_pd(_mm256_cmp_pd(a, b, _CMP_NEQ_UQ), d_broadcast(1));
}
FORCE_INLINE double d_reduce_max(f64v a) {
    a = d_max(a, _mm256_permute_pd(a, 5));
    return _mm_cvtsd_f64(_mm_max_sd(_mm256_castpd256_pd128(a), _mm256_extractf128_pd(a, 1)));
}
FORCE_INLINE double d_reduce_add(f64v a) {
    a = d_add(a, _mm256_permute_pd(a, 5));
    return _mm256_cvtsd_f64(a) + _mm_cvtsd_f64(_mm256_extractf128_pd(a, 1));
}
FORCE_INLINE f64v d_reduce_add_each(const f64v *a) {
    f64v first = _mm256_hadd_pd(a[0], a[1]), second = _mm256_hadd_pd(a[2], a[3]);
    return d_add(_mm256_permute2f128_pd(first, second, 0x20), _mm256_permute2f128_pd(first, second, 0x31));
}
