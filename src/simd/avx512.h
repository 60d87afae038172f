/* AVX-512 with VNNI. lanes.pxd documents each wrapper. */
#include <immintrin.h>
#include "compiler.h"

enum { LANES = 16, D_LANES = 8, TILE_VECTORS = 2, TILE_QUERIES = 8, CODE_MAX = 127, CODE_BIAS = 128 };
enum { HAS_INT16_SUMS = 0 };
typedef __m512 f32v;
typedef __m512i i32v;
typedef __m512d f64v;

#define f_load _mm512_loadu_ps
#define f_store _mm512_storeu_ps
#define f_broadcast _mm512_set1_ps
#define f_add _mm512_add_ps
#define f_sub _mm512_sub_ps
#define f_mul _mm512_mul_ps
#define f_div _mm512_div_ps
#define f_fma _mm512_fmadd_ps
#define f_min _mm512_min_ps
#define f_max _mm512_max_ps
#define f_sqrt _mm512_sqrt_ps
#define f_abs _mm512_abs_ps
#define f_reduce_add _mm512_reduce_add_ps
#define f_reduce_max _mm512_reduce_max_ps
#define f_from_bits _mm512_castsi512_ps
#define f_to_bits _mm512_castps_si512
#define f_round _mm512_cvtps_epi32
FORCE_INLINE uint32_t f_le(f32v a, f32v b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
FORCE_INLINE f32v f_select_le(f32v a, f32v b, f32v if_true, f32v if_false) {
    return _mm512_mask_mov_ps(if_false, f_le(a, b), if_true);
}
FORCE_INLINE f32v add_adjacent_lanes(f32v a, f32v b) {
    return f_add(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xDD));
}
FORCE_INLINE f32v add_adjacent_blocks(f32v a, f32v b) {
    return f_add(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
}
FORCE_INLINE f32v add_within_blocks(const f32v *a) {
    return add_adjacent_lanes(add_adjacent_lanes(a[0], a[1]), add_adjacent_lanes(a[2], a[3]));
}
FORCE_INLINE f32v f_reduce_add_each(const f32v *a) {
    return add_adjacent_blocks(add_adjacent_blocks(add_within_blocks(a), add_within_blocks(a + 4)),
                               add_adjacent_blocks(add_within_blocks(a + 8), add_within_blocks(a + 12)));
}
FORCE_INLINE f32v f_swap_lanes(f32v a, int bit) {
    i32v lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(bit)), a);
}
FORCE_INLINE void transpose_words(const float *source, size_t source_stride, float *target, size_t target_stride) {
    /* Loading the quarters of a vector from four rows leaves only 4 x 4 transpositions, which stay within a quarter. */
    for (int column = 0; column < 16; column += 4) {
        f32v rows[4];
        for (int i = 0; i < 4; i++) {
            const float *row = source + i * source_stride + column;
            rows[i] = _mm512_castps128_ps512(_mm_loadu_ps(row));
            rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(row + 4 * source_stride), 1);
            rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(row + 8 * source_stride), 2);
            rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(row + 12 * source_stride), 3);
        }
        f32v low01 = _mm512_unpacklo_ps(rows[0], rows[1]), high01 = _mm512_unpackhi_ps(rows[0], rows[1]);
        f32v low23 = _mm512_unpacklo_ps(rows[2], rows[3]), high23 = _mm512_unpackhi_ps(rows[2], rows[3]);
        _mm512_storeu_ps(target + column * target_stride, _mm512_shuffle_ps(low01, low23, 0x44));
        _mm512_storeu_ps(target + (column + 1) * target_stride, _mm512_shuffle_ps(low01, low23, 0xEE));
        _mm512_storeu_ps(target + (column + 2) * target_stride, _mm512_shuffle_ps(high01, high23, 0x44));
        _mm512_storeu_ps(target + (column + 3) * target_stride, _mm512_shuffle_ps(high01, high23, 0xEE));
    }
}
FORCE_INLINE f32v f_from_doubles(f64v a, f64v b) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(a)), _mm512_cvtpd_ps(b), 1);
}

#define i_load _mm512_loadu_si512
#define i_store _mm512_storeu_si512
#define i_broadcast _mm512_set1_epi32
#define i_add _mm512_add_epi32
#define i_and _mm512_and_si512
#define i_min_int16 _mm512_min_epi16
#define i_shift_left _mm512_slli_epi32
#define i_min _mm512_min_epu32
#define i_max _mm512_max_epi32
#define i_reduce_min _mm512_reduce_min_epu32
#define i_reduce_add _mm512_reduce_add_epi32
#define i_to_float _mm512_cvtepi32_ps
FORCE_INLINE void i_store_bytes(void *p, i32v a) { _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8(a)); }
/* The compress instruction with a memory destination is microcoded on Zen 4. */
FORCE_INLINE void i_compress_store(void *p, i32v a, uint32_t mask) {
    i_store(p, _mm512_mask_compress_epi32(a, (__mmask16)mask, a));
}
FORCE_INLINE i32v i_xor3(i32v a, i32v b, i32v c) { return _mm512_ternarylogic_epi32(c, a, b, 0x96); }
FORCE_INLINE i32v i_majority(i32v a, i32v b, i32v parity) { return _mm512_ternarylogic_epi32(a, b, parity, 0xD4); }
FORCE_INLINE i32v i_count_less(i32v total, i32v a, i32v b) {
    return i_add(total, _mm512_srli_epi32(_mm512_sub_epi32(a, b), 31));
}
FORCE_INLINE i32v i_load_int8(const void *p) { return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p)); }
FORCE_INLINE i32v i_dot_int16(i32v total, i32v a, i32v b) { return i_add(total, _mm512_madd_epi16(a, b)); }
FORCE_INLINE i32v i_add_mulhrs(i32v total, i32v a, i32v b) {
    return _mm512_add_epi16(total, _mm512_mulhrs_epi16(a, b));
}

#if defined(__GNUC__) && !defined(__clang__)
/* With the intrinsic, gcc 12 copies every accumulator twice in each loop iteration, and spills some. */
FORCE_INLINE i32v i_half_dot(i32v total, i32v x, i32v q) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(x), "v"(q));
    return total;
}
#else
#define i_half_dot _mm512_dpbusd_epi32
#endif
#define i_widen_sums(sums) (sums)
FORCE_INLINE i32v i_dot(i32v total, i32v x, i32v y, i32v p, i32v q) {
    return i_half_dot(i_half_dot(total, x, p), y, q);
}
#define SAD_SLOT(lane) ((lane) / 4 * 2 + (lane) % 2 + (lane) / 2 % 2 * 8)
FORCE_INLINE i32v i_sad(i32v total, i32v x, i32v y, const void *q) {
    i32v query = _mm512_set1_epi64(read64(q));
    return i_add(total, _mm512_packus_epi32(_mm512_sad_epu8(x, query), _mm512_sad_epu8(y, query)));
}

#define d_load _mm512_loadu_pd
#define d_store _mm512_storeu_pd
#define d_broadcast _mm512_set1_pd
#define d_add _mm512_add_pd
#define d_sub _mm512_sub_pd
#define d_mul _mm512_mul_pd
#define d_min _mm512_min_pd
#define d_max _mm512_max_pd
#define d_reduce_max _mm512_reduce_max_pd
#define d_abs _mm512_abs_pd
#define d_sqrt _mm512_sqrt_pd
FORCE_INLINE f64v d_sub_via_fma(f64v a, f64v b) { return _mm512_fmsub_pd(a, d_broadcast(1), b); }
FORCE_INLINE f64v d_load_floats(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
FORCE_INLINE f64v d_load_halves(const void *p) { return _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128(p))); }
FORCE_INLINE f64v d_and(f64v a, const void *mask) { return _mm512_and_pd(a, d_load(mask)); }
FORCE_INLINE uint32_t d_le(f64v a, f64v b) { return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ); }
FORCE_INLINE f64v d_replace_nan(f64v a, f64v b) {
    return _mm512_mask_mov_pd(a, _mm512_cmp_pd_mask(a, a, _CMP_UNORD_Q), b);
}
FORCE_INLINE f64v d_not_equal(f64v a, f64v b) {
    return _mm512_maskz_mov_pd(_mm512_cmp_pd_mask(a, b, _CMP_NEQ_UQ), d_broadcast(1));
}
FORCE_INLINE double d_reduce_add(f64v a) {
    a = d_add(a, _mm512_permute_pd(a, 0x55));
    a = d_add(a, _mm512_permutex_pd(a, 0x4E));
    return _mm512_cvtsd_f64(a) + _mm256_cvtsd_f64(_mm512_extractf64x4_pd(a, 1));
}
FORCE_INLINE f64v add_pairs(f64v a, f64v b) { return d_add(_mm512_unpacklo_pd(a, b), _mm512_unpackhi_pd(a, b)); }
FORCE_INLINE f64v add_quads(f64v a, f64v b) {
    return d_add(_mm512_shuffle_f64x2(a, b, 0x88), _mm512_shuffle_f64x2(a, b, 0xDD));
}
FORCE_INLINE f64v reduce_four_vectors(const f64v *a) { return add_quads(add_pairs(a[0], a[1]), add_pairs(a[2], a[3])); }
FORCE_INLINE f64v d_reduce_add_each(const f64v *a) {
    return add_quads(reduce_four_vectors(a), reduce_four_vectors(a + 4));
}
