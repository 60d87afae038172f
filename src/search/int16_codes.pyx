# 16-bit codes, for dot products whose error must be far smaller than that of 8-bit codes.
#
# A vector's step is its norm over INT16_CODE_NORM. So no code exceeds 16 bits, no sum of products exceeds 31, and the
# error does not depend on how the norm is spread over the coordinates.

cdef enum:
    INT16_CODE_NORM = 32000
    MAX_INT16_DIMS = 1 << 16  # so that the rounding errors of a vector add little to that norm


cdef inline float get_int16_error(Py_ssize_t dims) noexcept nogil:
    """Return the largest |x - x'| in steps: half a step in each coordinate, and the rounding of x / step."""
    return sqrtf(dims) / 2 + INT16_CODE_NORM * <float>2.0 ** -21


cdef inline void quantize_to_int16(
    const float* offsets, float step, Py_ssize_t pair_count, uint32_t* code_pairs
) noexcept nogil:
    """Write the codes of coordinates i and i + `pair_count` to the two halves of `code_pairs[i]`.

    Up to LANES - 1 more pairs are read and written.
    """
    cdef f32v inverse_step = f_broadcast(1 / step)
    cdef i32v low, high
    cdef Py_ssize_t i
    for i from 0 <= i < pair_count by LANES:
        low = f_round(f_mul(f_load(offsets + i), inverse_step))
        high = f_round(f_mul(f_load(offsets + pair_count + i), inverse_step))
        i_store(code_pairs + i, i_add(i_and(low, i_broadcast(0xFFFF)), i_shift_left(high, 16)))
