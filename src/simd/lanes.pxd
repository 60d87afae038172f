# The SIMD operations that the kernels use. The header of each instruction set defines all of these names.
# The prefix gives the vector type: f_ is LANES floats, i_ is LANES unsigned 32-bit integers, and d_ is D_LANES
# doubles. A mask has one bit for each lane. Loads and stores need no alignment.

from libc.stdint cimport uint16_t, uint32_t, uint64_t


cdef extern from * nogil:
    enum:
        LANES
        D_LANES
        TILE_VECTORS  # a micro-kernel keeps TILE_VECTORS * LANES rows (at most 32) by TILE_QUERIES queries in registers
        TILE_QUERIES
        CODE_MAX  # i_dot is exact for codes in [-CODE_MAX, CODE_MAX], with CODE_BIAS added to the rows' codes
        CODE_BIAS
        HAS_INT16_SUMS  # i_dot adds modulo 2**16, to two sums in each lane: of bytes 0, 1, 4 and 5, and of the others

    ctypedef struct f32v:
        pass
    ctypedef struct i32v:
        pass
    ctypedef struct f64v:
        pass

    void prefetch(const void*)
    void prefetch_l2(const void*)
    int find_lowest_bit(uint32_t)  # the index of the lowest set bit; the argument must not be 0
    int find_lowest_bit64(uint64_t)
    int count_bits(uint32_t)
    int count_bits64(uint64_t)
    uint32_t float_to_bits(float)
    float bits_to_float(uint32_t)
    float half_to_float(uint16_t bits)
    uint32_t read32(const void*)
    uint64_t read64(const void*)

    f32v f_load(const float*)
    void f_store(float*, f32v)
    f32v f_broadcast(float)
    f32v f_add(f32v, f32v)
    f32v f_sub(f32v, f32v)
    f32v f_mul(f32v, f32v)
    f32v f_div(f32v, f32v)
    f32v f_fma(f32v a, f32v b, f32v c)  # a * b + c, fused or not: for bounds, never for exact distances
    f32v f_min(f32v, f32v)
    f32v f_max(f32v, f32v)
    f32v f_abs(f32v)
    f32v f_sqrt(f32v)
    uint32_t f_le(f32v a, f32v b)  # the mask of a <= b
    f32v f_select_le(f32v a, f32v b, f32v if_true, f32v if_false)
    f32v f_swap_lanes(f32v, int bit)  # lane i receives lane i ^ bit, where `bit` is a power of two below LANES
    float f_reduce_add(f32v)
    f32v f_reduce_add_each(const f32v* vectors)  # lane i is the sum of vectors[i], for LANES vectors
    float f_reduce_max(f32v)
    # Copies a square of LANES * LANES words, of any bit patterns. The strides are in words.
    void transpose_words(const float* source, size_t source_stride, float* target, size_t target_stride)
    f32v f_from_doubles(f64v low_lanes, f64v high_lanes)
    i32v f_to_bits(f32v)
    f32v f_from_bits(i32v)
    i32v f_round(f32v)  # to the nearest signed integer

    i32v i_load(const void*)
    i32v i_load_int8(const void*)  # 2 * LANES signed bytes, widened to 16 bits
    void i_store(void*, i32v)
    void i_store_bytes(void*, i32v)  # the low byte of each lane
    void i_compress_store(void*, i32v, uint32_t mask)  # the lanes in `mask`, contiguously; may write all LANES
    i32v i_broadcast(uint32_t)
    i32v i_add(i32v, i32v)
    i32v i_and(i32v, i32v)
    i32v i_xor3(i32v, i32v, i32v)  # the sum bits of a carry-save adder
    i32v i_majority(i32v a, i32v b, i32v parity)  # its carry bits: the majority of a, b and c, given i_xor3(a, b, c)
    i32v i_shift_left(i32v, int bits)
    i32v i_min(i32v, i32v)
    i32v i_max(i32v, i32v)  # lanes are signed
    uint32_t i_reduce_min(i32v)
    uint32_t i_reduce_add(i32v)
    i32v i_count_less(i32v total, i32v a, i32v b)  # total + (a < b), for a and b below 2**31
    f32v i_to_float(i32v)  # lanes are signed
    i32v i_min_int16(i32v, i32v)  # each lane holds two signed 16-bit integers
    i32v i_dot_int16(i32v total, i32v a, i32v b)  # likewise: the 32-bit total plus both products
    i32v i_add_mulhrs(i32v total, i32v a, i32v b)  # likewise: total + a * b / 2**15, with an error of at most 1

    # Each lane accumulates over eight bytes of one row, held in x and y, and eight bytes of a query.
    # For i_dot, a lane of x and p holds bytes 0-3, and a lane of y and q holds bytes 4-7. For i_sad, see SAD_SLOT.
    i32v i_dot(i32v total, i32v x, i32v y, i32v p, i32v q)
    i32v i_half_dot(i32v total, i32v x, i32v p)  # bytes 0-3 only
    i32v i_widen_sums(i32v)  # with HAS_INT16_SUMS, adds the two signed sums of each lane; otherwise the identity
    i32v i_sad(i32v total, i32v x, i32v y, const void* query)  # sum of absolute differences of unsigned bytes
    int SAD_SLOT(int lane)  # the index of the lane's eight bytes in the concatenation of x and y

    f64v d_load(const double*)
    f64v d_load_floats(const float*)
    f64v d_load_halves(const void*)  # D_LANES float16 values
    void d_store(double*, f64v)
    f64v d_broadcast(double)
    f64v d_add(f64v, f64v)
    f64v d_sub(f64v, f64v)
    f64v d_sub_via_fma(f64v a, f64v b)  # a * 1 - b: bit-identical to d_sub, but on other ports on some processors
    f64v d_mul(f64v, f64v)
    f64v d_min(f64v, f64v)
    f64v d_max(f64v, f64v)
    f64v d_abs(f64v)
    f64v d_sqrt(f64v)
    f64v d_and(f64v, const void* mask)  # `mask` points to 64 bits for each lane, all set or all clear
    uint32_t d_le(f64v a, f64v b)  # the mask of a <= b
    f64v d_replace_nan(f64v a, f64v b)  # a, or b where a is NaN
    f64v d_not_equal(f64v, f64v)  # 0 where equal, else 1
    double d_reduce_max(f64v)
    double d_reduce_add(f64v)  # pairwise: (a0 + a1) + (a2 + a3)
    f64v d_reduce_add_each(const f64v* vectors)  # lane i is d_reduce_add(vectors[i])
