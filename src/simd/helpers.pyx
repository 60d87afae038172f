# Constants, integer helpers and composite vector operations, built on the wrappers of lanes.pxd.

cdef enum:
    MAX_LANES = 16  # over all instruction sets; an array that a vector loop reads is padded to a multiple of this
    TILE_ROWS = TILE_VECTORS * LANES
    _MASK_BITS = 32
    _DOUBLE_MANTISSA_BITS = 52
    _DOUBLE_EXPONENT_BIAS = 1023

cdef float FLOAT_MAX = 3.4e38

cdef uint32_t LANE_INDICES[2 * MAX_LANES]
LANE_INDICES[:] = list(range(2 * MAX_LANES))
cdef uint32_t LANE_BIT_MASKS[MAX_LANES]
LANE_BIT_MASKS[:] = [1 << lane for lane in range(MAX_LANES)]
cdef uint64_t _PREFIX_MASK_TABLE[2 * MAX_LANES]
_PREFIX_MASK_TABLE[:] = [0xFFFFFFFFFFFFFFFF] * MAX_LANES + [0] * MAX_LANES

cdef struct float16:  # a struct, so that arithmetic on its bits does not compile
    uint16_t bits

ctypedef fused real:
    float16
    float
    double


cdef inline Py_ssize_t ceil_div(Py_ssize_t dividend, Py_ssize_t divisor) noexcept nogil:
    return (dividend + divisor - 1) // divisor


cdef inline Py_ssize_t round_up_to_lanes(Py_ssize_t count) noexcept nogil:
    """Round `count` up to a multiple of MAX_LANES."""
    return (count + MAX_LANES - 1) & -MAX_LANES


cdef inline int get_bit_length(uint64_t value) noexcept nogil:
    """Return the bit length of `value`, or one more if conversion to float64 rounds it up to a power of two."""
    cdef double rounded = <int64_t>value
    cdef int biased_exponent = <int>(read64(&rounded) >> _DOUBLE_MANTISSA_BITS)
    return biased_exponent - _DOUBLE_EXPONENT_BIAS + 1 if value else 0


cdef inline uint32_t make_prefix_mask(Py_ssize_t count) noexcept nogil:
    """Return the mask of the first `count` >= 0 lanes, or of all 32 if `count` is larger."""
    return <uint32_t>((<uint64_t>1 << min(count, <Py_ssize_t>_MASK_BITS)) - 1)


cdef inline f64v d_load_real(const real* values) noexcept nogil:
    if real is float16:
        return d_load_halves(values)
    elif real is float:
        return d_load_floats(values)
    else:
        return d_load(values)


cdef inline f64v d_mask_prefix(f64v values, Py_ssize_t count) noexcept nogil:
    """Set all but the first `count` lanes to zero, for -8 <= count <= 16."""
    return d_and(values, _PREFIX_MASK_TABLE + MAX_LANES - count)


cdef inline double d_first_lane(f64v values) noexcept nogil:
    cdef double lanes[D_LANES]
    d_store(lanes, values)
    return lanes[0]


cdef inline f32v f_load_offset(const double* values, const double* origin) noexcept nogil:
    """Subtract in float64, then round to float32, so that the error is relative to the offset and not to `origin`."""
    cdef f64v low_lanes = d_sub(d_load(values), d_load(origin))
    cdef f64v high_lanes = d_sub(d_load(values + D_LANES), d_load(origin + D_LANES))
    return f_from_doubles(low_lanes, high_lanes)


cdef inline f32v f_accumulate(f32v total, f32v difference, bint is_l2) noexcept nogil:
    """Add one coordinate's contribution to a reduced distance: squared L2, or L1."""
    return f_fma(difference, difference, total) if is_l2 else f_add(total, f_abs(difference))


cdef inline f32v f_select_lanes(uint32_t mask, f32v if_set, f32v if_clear) noexcept nogil:
    cdef f32v lane_bits = i_to_float(i_and(i_broadcast(mask), i_load(LANE_BIT_MASKS)))
    return f_select_le(lane_bits, f_broadcast(0), if_clear, if_set)


cdef inline float f_reduce_min(f32v values) noexcept nogil:
    return -f_reduce_max(f_sub(f_broadcast(0), values))
