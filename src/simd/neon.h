/* 64-bit Arm NEON with the dot product extension. lanes.pxd documents each wrapper. */
#include <arm_neon.h>
#include "compiler.h"

enum { LANES = 4, D_LANES = 2, TILE_VECTORS = 4, TILE_QUERIES = 4, CODE_MAX = 127, CODE_BIAS = 0 };
enum { HAS_INT16_SUMS = 0 };
typedef float32x4_t f32v;
typedef uint32x4_t i32v;
typedef float64x2_t f64v;

#define f_load vld1q_f32
#define f_store vst1q_f32
#define f_broadcast vdupq_n_f32
#define f_add vaddq_f32
#define f_sub vsubq_f32
#define f_mul vmulq_f32
#define f_div vdivq_f32
#define f_min vminq_f32
#define f_max vmaxq_f32
#define f_sqrt vsqrtq_f32
#define f_abs vabsq_f32
#define f_reduce_add vaddvq_f32
#define f_reduce_max vmaxvq_f32
#define f_from_bits vreinterpretq_f32_u32
#define f_to_bits vreinterpretq_u32_f32
FORCE_INLINE f32v f_fma(f32v a, f32v b, f32v c) { return vfmaq_f32(c, a, b); }
FORCE_INLINE uint32_t f_le(f32v a, f32v b) { return vaddvq_u32(vandq_u32(vcleq_f32(a, b), (i32v){1, 2, 4, 8})); }
FORCE_INLINE f32v f_select_le(f32v a, f32v b, f32v if_true, f32v if_false) {
    return vbslq_f32(vcleq_f32(a, b), if_true, if_false);
}
FORCE_INLINE f32v f_reduce_add_each(const f32v *a) {
    return vpaddq_f32(vpaddq_f32(a[0], a[1]), vpaddq_f32(a[2], a[3]));
}
FORCE_INLINE f32v f_swap_lanes(f32v a, int bit) { return bit == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2); }
FORCE_INLINE void transpose_words(const float *source, size_t source_stride, float *target, size_t target_stride) {
    float32x4x2_t upper = vtrnq_f32(vld1q_f32(source), vld1q_f32(source + source_stride));
    float32x4x2_t lower = vtrnq_f32(vld1q_f32(source + 2 * source_stride), vld1q_f32(source + 3 * source_stride));
    for (int i = 0; i < 2; i++) {
        f32v a = upper.val[i], b = lower.val[i];
        vst1q_f32(target + i * target_stride, vcombine_f32(vget_low_f32(a), vget_low_f32(b)));
        vst1q_f32(target + (i + 2) * target_stride, vcombine_f32(vget_high_f32(a), vget_high_f32(b)));
    }
}
FORCE_INLINE f32v f_from_doubles(f64v a, f64v b) { return vcvt_high_f32_f64(vcvt_f32_f64(a), b); }
FORCE_INLINE i32v f_round(f32v a) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(a)); }

#define i_broadcast vdupq_n_u32
#define i_add vaddq_u32
#define i_and vandq_u32
#define i_min vminq_u32
#define i_reduce_min vminvq_u32
#define i_reduce_add vaddvq_u32
#define as_uint8 vreinterpretq_u8_u32
#define as_int8 vreinterpretq_s8_u32
FORCE_INLINE i32v i_load(const void *p) { return vreinterpretq_u32_u8(vld1q_u8(p)); }
FORCE_INLINE void i_store(void *p, i32v a) { vst1q_u8(p, as_uint8(a)); }
FORCE_INLINE void i_store_bytes(void *p, i32v a) {
    uint8x16_t low = vqtbl1q_u8(as_uint8(a), as_uint8(i_broadcast(0x0C080400)));
    memcpy(p, &low, 4);
}
FORCE_INLINE void i_compress_store(void *p, i32v a, uint32_t mask) {
    /* For each mask, the byte offsets of its lanes. */
    static const uint32_t byte_offsets[16] = {0, 0, 0x04, 0x0400, 0x08, 0x0800, 0x0804, 0x080400, 0x0C, 0x0C00, 0x0C04,
                                        0x0C0400, 0x0C08, 0x0C0800, 0x0C0804, 0x0C080400};
    i32v lanes = vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(byte_offsets[mask]))));
    vst1q_u8(p, vqtbl1q_u8(as_uint8(a), as_uint8(vmlaq_n_u32(i_broadcast(0x03020100), lanes, 0x01010101))));
}
FORCE_INLINE i32v i_xor3(i32v a, i32v b, i32v c) { return veorq_u32(veorq_u32(a, b), c); }
FORCE_INLINE i32v i_majority(i32v a, i32v b, i32v parity) { return vbslq_u32(veorq_u32(a, b), vmvnq_u32(parity), a); }
FORCE_INLINE i32v i_count_less(i32v total, i32v a, i32v b) { return vsubq_u32(total, vcltq_u32(a, b)); }
FORCE_INLINE i32v i_shift_left(i32v a, int bits) { return vshlq_u32(a, vdupq_n_s32(bits)); }
FORCE_INLINE i32v i_max(i32v a, i32v b) {
    return vreinterpretq_u32_s32(vmaxq_s32(vreinterpretq_s32_u32(a), vreinterpretq_s32_u32(b)));
}
FORCE_INLINE i32v i_min_int16(i32v a, i32v b) {
    return vreinterpretq_u32_s16(vminq_s16(vreinterpretq_s16_u32(a), vreinterpretq_s16_u32(b)));
}
FORCE_INLINE i32v i_load_int8(const void *p) { return vreinterpretq_u32_s16(vmovl_s8(vld1_s8((const int8_t *)p))); }
FORCE_INLINE i32v i_dot_int16(i32v total, i32v a, i32v b) {
    int16x8_t x = vreinterpretq_s16_u32(a), y = vreinterpretq_s16_u32(b);
    int32x4_t sums = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
    return i_add(total, vreinterpretq_u32_s32(sums));
}
FORCE_INLINE i32v i_add_mulhrs(i32v total, i32v a, i32v b) {
    int16x8_t product = vqrdmulhq_s16(vreinterpretq_s16_u32(a), vreinterpretq_s16_u32(b));
    return vreinterpretq_u32_s16(vaddq_s16(vreinterpretq_s16_u32(total), product));
}
FORCE_INLINE f32v i_to_float(i32v a) { return vcvtq_f32_s32(vreinterpretq_s32_u32(a)); }

FORCE_INLINE i32v i_half_dot(i32v total, i32v x, i32v p) {
    return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(total), as_int8(x), as_int8(p)));
}
#define i_widen_sums(sums) (sums)
FORCE_INLINE i32v i_dot(i32v total, i32v x, i32v y, i32v p, i32v q) {
    return i_half_dot(i_half_dot(total, x, p), y, q);
}
#define SAD_SLOT(lane) (lane)
FORCE_INLINE i32v i_sad(i32v total, i32v x, i32v y, const void *q) {
    uint8x16_t first = vabdq_u8(as_uint8(vuzp1q_u32(x, y)), as_uint8(i_broadcast(read32(q))));
    uint8x16_t second = vabdq_u8(as_uint8(vuzp2q_u32(x, y)), as_uint8(i_broadcast(read32((const char *)q + 4))));
    return vdotq_u32(vdotq_u32(total, first, vdupq_n_u8(1)), second, vdupq_n_u8(1));
}

#define d_load vld1q_f64
#define d_store vst1q_f64
#define d_broadcast vdupq_n_f64
#define d_add vaddq_f64
#define d_sub vsubq_f64
#define d_sub_via_fma d_sub
#define d_mul vmulq_f64
#define d_min vminq_f64
#define d_max vmaxq_f64
#define d_reduce_max vmaxvq_f64
#define d_abs vabsq_f64
#define d_sqrt vsqrtq_f64
#define d_reduce_add vaddvq_f64
FORCE_INLINE f64v d_reduce_add_each(const f64v *a) { return vpaddq_f64(a[0], a[1]); }
FORCE_INLINE f64v d_load_floats(const float *p) { return vcvt_f64_f32(vld1_f32(p)); }
FORCE_INLINE f64v d_load_halves(const void *p) {
    return vcvt_f64_f32(vget_low_f32(vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(read32(p))))));
}
FORCE_INLINE f64v d_and(f64v a, const void *mask) { return vbslq_f64(vld1q_u64(mask), a, d_broadcast(0)); }
FORCE_INLINE uint32_t d_le(f64v a, f64v b) {
    return (uint32_t)vaddvq_u64(vandq_u64(vcleq_f64(a, b), (uint64x2_t){1, 2}));
}
FORCE_INLINE f64v d_replace_nan(f64v a, f64v b) { return vbslq_f64(vceqq_f64(a, a), a, b); }
FORCE_INLINE f64v d_not_equal(f64v a, f64v b) { return vbslq_f64(vceqq_f64(a, b), d_broadcast(0), d_broadcast(1)); }
