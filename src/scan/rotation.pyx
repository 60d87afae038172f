# A randomized Hadamard transform (Ailon and Chazelle): fixed random signs, then butterflies. It is applied before
# quantization where single coordinates dominate a row's norm and would force a coarse quantization step.
#
# Each stage is orthogonal, so norms and dot products are preserved, and adds a rounding error of at most 3 * 2**-24
# times the norm. The dimension need not be a power of two: a vector without a partner skips that stage.

cdef enum:
    _MAX_LANE_STAGES = 4  # log2(MAX_LANES)


cdef const float* _create_random_signs(Py_ssize_t dims, BufferOwner buffers) except NULL:
    """Return the signs, divided by sqrt(LANES) to normalize the butterflies within a vector."""
    cdef Py_ssize_t j, padded_dims = round_up_to_lanes(dims)
    cdef float* signs = <float*>buffers.allocate(padded_dims * sizeof(float))
    for j in range(padded_dims):
        signs[j] = (1 if mix_hash64(j + 1) >> 63 else -1) / sqrt(LANES)
    return signs


cdef inline void _butterfly_lanes(float* values, const float* signs) noexcept nogil:
    """Transform one vector in place."""
    cdef f32v transformed = f_mul(f_load(values), f_load(signs))
    cdef f32v stage_bit, own_sign
    cdef int stage
    for stage in range(_MAX_LANE_STAGES):
        if 1 << stage < LANES:
            stage_bit = i_to_float(i_and(i_load(LANE_INDICES), i_broadcast(1 << stage)))
            own_sign = f_select_le(stage_bit, f_broadcast(0), f_broadcast(1), f_broadcast(-1))
            transformed = f_fma(transformed, own_sign, f_swap_lanes(transformed, 1 << stage))
    f_store(values, transformed)


cdef float _apply_hadamard_rotation(float* values, Py_ssize_t count, const float* signs) noexcept nogil:
    """Rotate `count` values, padded to whole vectors, in place. Return their largest magnitude."""
    cdef Py_ssize_t start, j, span = LANES
    cdef Py_ssize_t vector_stop = count & -LANES
    cdef float normalizer = sqrtf(0.5)
    cdef f32v scaled_lower, upper, max_magnitude = f_broadcast(0)
    if 0 < vector_stop < count:  # an overlapping vector mixes the remainder into the whole vectors
        _butterfly_lanes(values + count - LANES, signs)
    for j from 0 <= j < vector_stop by LANES:
        _butterfly_lanes(values + j, signs + j)
    while span < vector_stop:
        for start from 0 <= start < vector_stop - span by 2 * span:
            for j from start <= j < min(start + span, vector_stop - span) by LANES:
                scaled_lower = f_mul(f_load(values + j), f_broadcast(normalizer))
                upper = f_load(values + j + span)
                f_store(values + j, f_fma(upper, f_broadcast(normalizer), scaled_lower))
                f_store(values + j + span, f_fma(upper, f_broadcast(-normalizer), scaled_lower))
        span *= 2
    for j from 0 <= j < count by LANES:
        max_magnitude = f_max(max_magnitude, f_abs(f_load(values + j)))
    return f_reduce_max(max_magnitude)
