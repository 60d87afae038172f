/* Fallback for any processor and compiler. lanes.pxd documents each wrapper. */
#include <math.h>
#include "compiler.h"

/* Codes have seven bits so that i_dot can sum in 16-bit lanes, which every vector unit multiplies. */
enum { LANES = 4, D_LANES = 2, TILE_VECTORS = 2, TILE_QUERIES = 4, CODE_MAX = 63, CODE_BIAS = 0 };
enum { HAS_INT16_SUMS = 0 };

/* PER_LANE evaluates an expression lane by lane. VECTORIZED and SELECT_LANES use the compiler's vector extension
   where it has one, and PER_LANE otherwise. A, B and C are the operands a, b and c in either form. */
#define PER_LANE(type, value) \
    { type r; for (int i = 0; i < (int)(16 / sizeof r.lanes[0]); i++) r.lanes[i] = (value); return r; }
#ifdef __GNUC__
#define VECTOR_OF(type) struct { type lanes __attribute__((vector_size(16))); }
#define VECTORIZED(type, value) { return (type){value}; }
#define SELECT_LANES(type, condition, if_true, if_false) { \
    __typeof__(condition) m = condition; \
    return (type){(__typeof__(if_true))((m & (__typeof__(m))if_true) | (~m & (__typeof__(m))if_false))}; \
}
#define OPERAND(x) x.lanes
#else
#define VECTOR_OF(type) struct { type lanes[16 / sizeof(type)]; }
#define VECTORIZED PER_LANE
#define SELECT_LANES(type, condition, if_true, if_false) PER_LANE(type, condition ? if_true : if_false)
#define OPERAND(x) x.lanes[i]
#endif
#define A OPERAND(a)
#define B OPERAND(b)
#define C OPERAND(c)
#define SCALAR_MIN(x, y) ((x) < (y) ? (x) : (y))
#define SCALAR_MAX(x, y) ((x) > (y) ? (x) : (y))
#define DEFINE_CAST(name, to, from) FORCE_INLINE to name(from a) { to r; memcpy(&r, &a, 16); return r; }
#define DEFINE_LOAD(name, type, pointer) \
    FORCE_INLINE type name(const pointer *p) { type r; memcpy(&r, p, 16); return r; }

typedef VECTOR_OF(float) f32v;
typedef VECTOR_OF(uint32_t) i32v;
typedef VECTOR_OF(double) f64v;
typedef VECTOR_OF(int32_t) s32v;
typedef VECTOR_OF(int16_t) s16v;
typedef VECTOR_OF(uint64_t) u64v;
DEFINE_CAST(f_to_bits, i32v, f32v)
DEFINE_CAST(f_from_bits, f32v, i32v)
DEFINE_CAST(as_signed, s32v, i32v)
DEFINE_CAST(from_signed, i32v, s32v)
DEFINE_CAST(as_int16, s16v, i32v)
DEFINE_CAST(from_int16, i32v, s16v)
DEFINE_CAST(as_uint64, u64v, f64v)
DEFINE_CAST(as_doubles, f64v, u64v)
DEFINE_LOAD(f_load, f32v, float)
DEFINE_LOAD(i_load, i32v, void)
DEFINE_LOAD(d_load, f64v, double)
DEFINE_LOAD(load_uint64, u64v, void)

FORCE_INLINE void i_store(void *p, i32v a) { memcpy(p, &a, 16); }
FORCE_INLINE void i_store_bytes(void *p, i32v a) {
    for (int i = 0; i < LANES; i++) ((uint8_t *)p)[i] = (uint8_t)a.lanes[i];
}
FORCE_INLINE void i_compress_store(void *p, i32v a, uint32_t mask) {
    for (int i = 0, stored_count = 0; i < LANES; stored_count += mask >> i++ & 1)
        ((uint32_t *)p)[stored_count] = a.lanes[i];
}
FORCE_INLINE i32v i_broadcast(uint32_t x) { return (i32v){{x, x, x, x}}; }
FORCE_INLINE i32v i_add(i32v a, i32v b) VECTORIZED(i32v, A + B)
FORCE_INLINE i32v i_and(i32v a, i32v b) VECTORIZED(i32v, A & B)
FORCE_INLINE i32v i_shift_left(i32v a, int bits) VECTORIZED(i32v, A << bits)
FORCE_INLINE i32v i_min(i32v a, i32v b) SELECT_LANES(i32v, A < B, A, B)
FORCE_INLINE s32v max_int32(s32v a, s32v b) SELECT_LANES(s32v, A > B, A, B)
FORCE_INLINE i32v i_max(i32v a, i32v b) { return from_signed(max_int32(as_signed(a), as_signed(b))); }
FORCE_INLINE uint32_t i_reduce_min(i32v a) {
    return SCALAR_MIN(SCALAR_MIN(a.lanes[0], a.lanes[1]), SCALAR_MIN(a.lanes[2], a.lanes[3]));
}
FORCE_INLINE uint32_t i_reduce_add(i32v a) { return a.lanes[0] + a.lanes[1] + a.lanes[2] + a.lanes[3]; }
FORCE_INLINE i32v i_xor3(i32v a, i32v b, i32v c) VECTORIZED(i32v, A ^ B ^ C)
FORCE_INLINE i32v i_majority(i32v a, i32v b, i32v c) VECTORIZED(i32v, (A & B) | ((A ^ B) & ~C))
FORCE_INLINE i32v i_count_less(i32v c, i32v a, i32v b) VECTORIZED(i32v, C + ((A - B) >> 31))
FORCE_INLINE f32v i_to_float(i32v a) PER_LANE(f32v, (float)(int32_t)a.lanes[i])

FORCE_INLINE void f_store(float *p, f32v a) { memcpy(p, &a, 16); }
FORCE_INLINE f32v f_broadcast(float x) { return (f32v){{x, x, x, x}}; }
FORCE_INLINE f32v f_swap_lanes(f32v a, int bit) PER_LANE(f32v, a.lanes[i ^ bit])
FORCE_INLINE f32v f_add(f32v a, f32v b) VECTORIZED(f32v, A + B)
FORCE_INLINE f32v f_sub(f32v a, f32v b) VECTORIZED(f32v, A - B)
FORCE_INLINE f32v f_mul(f32v a, f32v b) VECTORIZED(f32v, A * B)
FORCE_INLINE f32v f_div(f32v a, f32v b) VECTORIZED(f32v, A / B)
FORCE_INLINE f32v f_fma(f32v a, f32v b, f32v c) VECTORIZED(f32v, A * B + C)
FORCE_INLINE f32v f_min(f32v a, f32v b) SELECT_LANES(f32v, A < B, A, B)
FORCE_INLINE f32v f_max(f32v a, f32v b) SELECT_LANES(f32v, A > B, A, B)
FORCE_INLINE f32v f_abs(f32v a) { return f_from_bits(i_and(f_to_bits(a), i_broadcast(0x7FFFFFFF))); }
FORCE_INLINE f32v f_sqrt(f32v a) PER_LANE(f32v, sqrtf(a.lanes[i]))
FORCE_INLINE f32v f_select_le(f32v a, f32v b, f32v if_true, f32v if_false)
    SELECT_LANES(f32v, A <= B, OPERAND(if_true), OPERAND(if_false))
FORCE_INLINE uint32_t f_le(f32v a, f32v b) {
    i32v bits = f_to_bits(f_select_le(a, b, f_from_bits((i32v){{1, 2, 4, 8}}), f_broadcast(0)));
    uint64_t pairs = read64(&bits) | read64((char *)&bits + 8);
    return (uint32_t)(pairs | pairs >> 32);
}
FORCE_INLINE float f_reduce_add(f32v a) { return (a.lanes[0] + a.lanes[1]) + (a.lanes[2] + a.lanes[3]); }
FORCE_INLINE f32v f_reduce_add_each(const f32v *a) PER_LANE(f32v, f_reduce_add(a[i]))
FORCE_INLINE float f_reduce_max(f32v a) {
    return SCALAR_MAX(SCALAR_MAX(a.lanes[0], a.lanes[1]), SCALAR_MAX(a.lanes[2], a.lanes[3]));
}
FORCE_INLINE void transpose_words(const float *source, size_t source_stride, float *target, size_t target_stride) {
    for (int j = 0; j < LANES; j++) {
        for (int i = 0; i < LANES; i++) memcpy(target + j * target_stride + i, source + i * source_stride + j, 4);
    }
}
FORCE_INLINE f32v f_from_doubles(f64v a, f64v b) {
    return (f32v){{(float)a.lanes[0], (float)a.lanes[1], (float)b.lanes[0], (float)b.lanes[1]}};
}
FORCE_INLINE i32v f_round(f32v a) PER_LANE(i32v, (int32_t)(a.lanes[i] + copysignf(0.5f, a.lanes[i])))

FORCE_INLINE s16v min_int16(s16v a, s16v b) SELECT_LANES(s16v, A < B, A, B)
FORCE_INLINE i32v i_min_int16(i32v a, i32v b) { return from_int16(min_int16(as_int16(a), as_int16(b))); }
FORCE_INLINE i32v multiply_int16_pairs(s16v a, s16v b)
    PER_LANE(i32v, (uint32_t)(a.lanes[2 * i] * b.lanes[2 * i]) + (uint32_t)(a.lanes[2 * i + 1] * b.lanes[2 * i + 1]))
FORCE_INLINE s16v widen_int8(const int8_t *p) PER_LANE(s16v, p[i])
FORCE_INLINE i32v i_load_int8(const void *p) { return from_int16(widen_int8((const int8_t *)p)); }
FORCE_INLINE i32v i_dot_int16(i32v c, i32v a, i32v b) {
    return i_add(c, multiply_int16_pairs(as_int16(a), as_int16(b)));
}
FORCE_INLINE s16v add_mulhrs_int16(s16v c, s16v a, s16v b)
    PER_LANE(s16v, (int16_t)(c.lanes[i] + (a.lanes[i] * b.lanes[i] >> 16) * 2 + 1))
FORCE_INLINE i32v i_add_mulhrs(i32v c, i32v a, i32v b) {
    return from_int16(add_mulhrs_int16(as_int16(c), as_int16(a), as_int16(b)));
}

#define BROADCAST_QUERY_WORD(half) i_broadcast(read32((const char *)q + 4 * half))
FORCE_INLINE s32v add_high_int16(s32v a, s32v b) VECTORIZED(s32v, (A >> 16) + (B >> 16))
FORCE_INLINE i32v accumulate_int16_pairs(i32v c, i32v a) {
    return i_add(c, from_signed(add_high_int16(as_signed(a), as_signed(i_shift_left(a, 16)))));
}
FORCE_INLINE s16v multiply_high_bytes(s16v a, s16v b) VECTORIZED(s16v, (A >> 8) * (B >> 8))
FORCE_INLINE s16v add_int16(s16v a, s16v b) VECTORIZED(s16v, A + B)
FORCE_INLINE s16v multiply_byte_pairs(i32v a, i32v b) {
    s16v low = multiply_high_bytes(as_int16(i_shift_left(a, 8)), as_int16(i_shift_left(b, 8)));
    return add_int16(low, multiply_high_bytes(as_int16(a), as_int16(b)));
}
#define i_widen_sums(sums) (sums)
FORCE_INLINE i32v i_dot(i32v total, i32v x, i32v y, i32v p, i32v q) {
    return accumulate_int16_pairs(total, from_int16(add_int16(multiply_byte_pairs(x, p), multiply_byte_pairs(y, q))));
}
FORCE_INLINE i32v i_half_dot(i32v total, i32v x, i32v p) {
    return accumulate_int16_pairs(total, from_int16(multiply_byte_pairs(x, p)));
}
FORCE_INLINE i32v add_bit_fields(i32v a, int bits, uint32_t mask) VECTORIZED(i32v, (A & mask) + (A >> bits & mask))
typedef VECTOR_OF(uint8_t) u8v;
DEFINE_CAST(as_bytes, u8v, i32v)
DEFINE_CAST(from_bytes, i32v, u8v)
FORCE_INLINE u8v abs_diff_bytes(u8v a, u8v b) SELECT_LANES(u8v, A > B, (A - B), (B - A))
FORCE_INLINE i32v add_abs_diff_pairs(i32v a, i32v b) {
    return add_bit_fields(from_bytes(abs_diff_bytes(as_bytes(a), as_bytes(b))), 8, 0x00FF00FF);
}
#define SAD_SLOT(lane) (lane)
FORCE_INLINE i32v i_sad(i32v total, i32v a, i32v b, const void *q) {
    i32v first = {{a.lanes[0], a.lanes[2], b.lanes[0], b.lanes[2]}},
         second = {{a.lanes[1], a.lanes[3], b.lanes[1], b.lanes[3]}};
    return accumulate_int16_pairs(total, i_add(add_abs_diff_pairs(first, BROADCAST_QUERY_WORD(0)),
                                               add_abs_diff_pairs(second, BROADCAST_QUERY_WORD(1))));
}

FORCE_INLINE f64v d_load_floats(const float *p) { return (f64v){{p[0], p[1]}}; }
FORCE_INLINE f64v d_load_halves(const void *p) {
    const uint16_t *bits = p;
    return (f64v){{half_to_float(bits[0]), half_to_float(bits[1])}};
}
FORCE_INLINE void d_store(double *p, f64v a) { memcpy(p, &a, 16); }
FORCE_INLINE f64v d_broadcast(double x) { return (f64v){{x, x}}; }
FORCE_INLINE f64v d_add(f64v a, f64v b) VECTORIZED(f64v, A + B)
FORCE_INLINE f64v d_sub(f64v a, f64v b) VECTORIZED(f64v, A - B)
#define d_sub_via_fma d_sub
FORCE_INLINE f64v d_mul(f64v a, f64v b) VECTORIZED(f64v, A * B)
FORCE_INLINE f64v d_min(f64v a, f64v b) SELECT_LANES(f64v, A < B, A, B)
FORCE_INLINE f64v d_max(f64v a, f64v b) SELECT_LANES(f64v, A > B, A, B)
FORCE_INLINE u64v and_uint64(u64v a, u64v b) VECTORIZED(u64v, A & B)
FORCE_INLINE f64v d_abs(f64v a) { return as_doubles(and_uint64(as_uint64(a), (u64v){{INT64_MAX, INT64_MAX}})); }
FORCE_INLINE f64v d_and(f64v a, const void *mask) { return as_doubles(and_uint64(as_uint64(a), load_uint64(mask))); }
FORCE_INLINE uint32_t d_le(f64v a, f64v b) { return (a.lanes[0] <= b.lanes[0]) | (a.lanes[1] <= b.lanes[1]) << 1; }
FORCE_INLINE f64v d_replace_nan(f64v a, f64v b) SELECT_LANES(f64v, A == A, A, B)
FORCE_INLINE f64v d_not_equal(f64v a, f64v b)
    SELECT_LANES(f64v, A == B, OPERAND(d_broadcast(0)), OPERAND(d_broadcast(1)))
FORCE_INLINE double d_reduce_max(f64v a) { return SCALAR_MAX(a.lanes[0], a.lanes[1]); }
FORCE_INLINE double d_reduce_add(f64v a) { return a.lanes[0] + a.lanes[1]; }
FORCE_INLINE f64v d_reduce_add_each(const f64v *a) PER_LANE(f64v, d_reduce_add(a[i]))
FORCE_INLINE f64v d_sqrt(f64v a) PER_LANE(f64v, sqrt(a.lanes[i]))

#undef A
#undef B
#undef C
#undef OPERAND
