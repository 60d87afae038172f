# 8-bit scalar quantization with measured errors. Rows and queries are quantized as float32 offsets from the center of
# an inverted list (residual encoding), so distant clusters and outliers cost the other lists no precision.
#
# DOT    A vector x becomes x' = step * codes, with a step of its own or of its norm bucket. |x - x'| is measured.
# SAD    x is clipped to the list's grid and rounded. The rounding error and the clipped-off sum are measured.
# BITS   Nothing is rounded; see bit_slicing.pyx.

cdef enum:
    _SAD_CODE_BIAS = 128  # i_sad compares unsigned bytes

cdef struct _VectorStats:
    float reduced_norm  # the sum of squares for L2, of magnitudes for L1
    float max_magnitude

cdef struct _QuantizationStats:
    float reduced_error  # in steps: the reduced norm of the rounding errors
    float clipped_sum  # in steps: the sum of the magnitudes that clipping removed
    uint32_t code_sum

cdef float _MIN_DOT_STEP = 2.0 ** -62  # the product of two steps is still a normal float32


cdef inline _VectorStats _subtract_center(
    const _QuantizedRows* rows, const double* coordinates, const double* center, float* offsets
) noexcept nogil:
    """Write `coordinates - center` to `offsets`, in whole code words because the rotation writes to all of those."""
    cdef f32v offset, reduced_norm = f_broadcast(0), max_magnitude = f_broadcast(0)
    cdef Py_ssize_t j, stop = (rows.dims + _CODE_WORD_BYTES - 1) & -_CODE_WORD_BYTES
    cdef bint is_l2 = rows.is_l2
    for j from 0 <= j < stop by LANES:
        offset = f_load_offset(coordinates + j, center + j)
        f_store(offsets + j, offset)
        reduced_norm = f_accumulate(reduced_norm, offset, is_l2)
        max_magnitude = f_max(max_magnitude, f_abs(offset))
    return _VectorStats(f_reduce_add(reduced_norm), f_reduce_max(max_magnitude))


cdef inline float _convert_to_norm(const _QuantizedRows* rows, float reduced_norm) noexcept nogil:
    return sqrtf(reduced_norm) if rows.is_l2 else reduced_norm


cdef inline float _compute_norm_upper_bound(const _QuantizedRows* rows, float reduced_norm) noexcept nogil:
    """Return at least the exact norm of a vector whose reduced norm was summed in float32."""
    cdef float underflow_margin = 1e-36
    return _convert_to_norm(rows, reduced_norm + underflow_margin) * rows.round_up_factor


cdef inline _QuantizationStats _quantize_vector(
    const _QuantizedRows* rows, const float* offsets, float step, uint32_t bias, bint is_l2, uint8_t* codes
) noexcept nogil:
    """Write `round(offsets / step) + bias` to `codes`. Only L1 clips: an L2 step covers the largest magnitude."""
    cdef f32v value, clipped, inverse_step = f_broadcast(1 / step)
    cdef f32v reduced_error = f_broadcast(0), clipped_sum = f_broadcast(0)
    cdef i32v code, code_sum = i_broadcast(0)
    cdef Py_ssize_t j, stop = _CODE_WORD_BYTES * rows.word_count
    for j from 0 <= j < stop by LANES:
        value = f_mul(f_load(offsets + j), inverse_step)
        clipped = value
        if not is_l2:
            clipped = f_max(f_min(value, f_broadcast(rows.max_code)), f_broadcast(-rows.max_code))
            clipped_sum = f_add(clipped_sum, f_abs(f_sub(value, clipped)))
        code = f_round(clipped)
        reduced_error = f_accumulate(reduced_error, f_sub(clipped, i_to_float(code)), is_l2)
        code_sum = i_add(code_sum, code)
        i_store_bytes(codes + j, i_add(code, i_broadcast(bias)))
    return _QuantizationStats(
        f_reduce_add(reduced_error), 0 if is_l2 else f_reduce_add(clipped_sum), i_reduce_add(code_sum)
    )


cdef inline float _rotate_and_choose_step(
    const _QuantizedRows* rows, float* offsets, _VectorStats stats
) noexcept nogil:
    """DOT: rotate `offsets` in place if the index has a rotation, and return the smallest step that covers them."""
    cdef float max_magnitude = stats.max_magnitude
    if rows.has_int16_codes:
        return max(sqrtf(stats.reduced_norm) / INT16_CODE_NORM, _MIN_DOT_STEP)
    if rows.random_signs != NULL:
        max_magnitude = _apply_hadamard_rotation(offsets, _CODE_WORD_BYTES * rows.word_count, rows.random_signs)
    cdef float step = max(max_magnitude / rows.max_code, _MIN_DOT_STEP)
    return max(step, _compute_min_run_step(rows, offsets)) if HAS_INT16_SUMS else step


cdef inline _QuantizationStats _quantize_dot_vector(
    const _QuantizedRows* rows, const float* offsets, float step, uint32_t bias, uint8_t* codes
) noexcept nogil:
    if not rows.has_int16_codes:
        return _quantize_vector(rows, offsets, step, bias, True, codes)
    quantize_to_int16(offsets, step, 2 * rows.word_count, <uint32_t*>codes)
    cdef float error = get_int16_error(rows.dims)
    return _QuantizationStats(error * error, 0, 0)


cdef inline float _compute_dot_error(
    const _QuantizedRows* rows, _QuantizationStats quantization, float norm
) noexcept nogil:
    """Return at least |x - x'|, float32 rounding included. The result and `norm` = |x| are in steps."""
    return sqrtf(quantization.reduced_error) * rows.round_up_factor + norm * (1 - rows.round_down_factor)


cdef inline float _compute_sad_error(
    const _QuantizedRows* rows, _QuantizationStats quantization, _VectorStats stats, float step
) noexcept nogil:
    """Return at least the L1 rounding error of the clipped vector, float32 rounding included."""
    cdef float rounding_error = quantization.reduced_error * step * rows.round_up_factor
    return rounding_error + 2 * stats.reduced_norm * (1 - rows.round_down_factor)


cdef inline void _set_dot_query(
    const _QuantizedRows* rows, _VectorStats stats, float step, _QuantizationStats quantization, _QuantizedQuery* query,
    uint8_t* codes,
) noexcept nogil:
    query.norm = _compute_norm_upper_bound(rows, stats.reduced_norm) / step
    query.quantization_error = _compute_dot_error(rows, quantization, query.norm)
    query.bias_total = 0 if HAS_INT16_SUMS else CODE_BIAS * quantization.code_sum
    if not rows.has_int16_codes:
        _write_initial_sums(rows, codes)
    query.scale = -2 * step
    query.offset = stats.reduced_norm * rows.round_down_factor


cdef inline void _quantize_query(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, float* offsets, _VectorStats stats,
    _QuantizedQuery* query, uint8_t* codes,
) noexcept nogil:
    """Quantize a query, given its `offsets` from the list's center. `query.state` must be set."""
    cdef _QuantizationStats quantization
    cdef float step = inverted_list.quantization_step
    query.scale = step
    query.clipped_sum = 0
    query.offset = 0
    if rows.quantizer == _DOT:
        step = _rotate_and_choose_step(rows, offsets, stats)
        quantization = _quantize_dot_vector(rows, offsets, step, 0, codes)
        _set_dot_query(rows, stats, step, quantization, query, codes)
    elif rows.quantizer == _SAD:
        quantization = _quantize_vector(rows, offsets, step, _SAD_CODE_BIAS, False, codes)
        query.clipped_sum = min(quantization.clipped_sum * step, FLOAT_MAX)
        query.offset = -_compute_sad_error(rows, quantization, stats, step)
    else:
        query.set_bit_count = _find_set_bits(query.state.coordinates, rows.dims, <Py_ssize_t*>codes)


cdef void _quantize_query_batch(
    _QuantizedRows rows, _ScanWorkspace* workspace, QueryState* states, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Quantize up to EMBED_BATCH_SIZE queries from `states[start]` on, for lists with a shared center.

    Each stage is a loop over all queries, because the stages of one short query form a dependency chain.
    """
    cdef Py_ssize_t i, stride = round_up_to_lanes(rows.dims), code_stride = workspace.code_stride
    cdef _QuantizedQuery* queries = workspace.queries + start
    cdef uint8_t* codes = workspace.query_codes + start * code_stride
    cdef float* offsets = workspace.offsets
    cdef _VectorStats stats[EMBED_BATCH_SIZE]
    cdef _QuantizationStats quantizations[EMBED_BATCH_SIZE]
    cdef float steps[EMBED_BATCH_SIZE]
    for i in range(count):
        queries[i].state = states + start + i
        stats[i] = _subtract_center(&rows, states[start + i].coordinates, rows.centers, offsets + i * stride)
    if rows.quantizer != _DOT:
        for i in range(count):
            _quantize_query(&rows, rows.lists, offsets + i * stride, stats[i], queries + i, codes + i * code_stride)
        return
    for i in range(count):
        steps[i] = _rotate_and_choose_step(&rows, offsets + i * stride, stats[i])
    for i in range(count):
        quantizations[i] = _quantize_dot_vector(&rows, offsets + i * stride, steps[i], 0, codes + i * code_stride)
    for i in range(count):
        _set_dot_query(&rows, stats[i], steps[i], quantizations[i], queries + i, codes + i * code_stride)
