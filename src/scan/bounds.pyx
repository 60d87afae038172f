# Lower and upper bounds on the reduced distance, from the integer totals of the micro-kernel. Below, x and q are the
# offsets of a row and a query from a list's center, and x' and q' are their quantized values.
#
# DOT    By Cauchy-Schwarz, q.x <= q'.x' + |q - q'| |x| + |q'| |x - x'|. That bounds |q|**2 + |x|**2 - 2 q.x from below.
# SAD    In each coordinate, |q - x| is the absolute difference of the clipped values plus that of the clipped-off
#        parts. By the triangle inequality, the latter add up to at least the difference of the two clipped sums.
# BITS   Every differing bit adds one quantization step to the reduced distance.

cdef inline void _add_dot_error_terms(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _QuantizedQuery* query
) noexcept nogil:
    """DOT: start the query's integer totals at the largest value of the two error terms.

    In units of the query's step times the row's step, one such value holds for a whole list.
    """
    cdef float query_error_term = query.quantization_error * inverted_list.max_norm
    cdef float row_error_term = (query.norm + query.quantization_error) * inverted_list.max_quantization_error
    cdef float max_product_error = (query_error_term + row_error_term) * rows.round_up_factor
    query.initial_total = <uint32_t>max_product_error + 1 - query.bias_total
    query.bound_width = -2 * query.scale * (max_product_error + 1)


cdef inline f32v _compute_dot_bound(i32v total, f32v row_steps, f32v row_offsets, f32v query_scale) noexcept nogil:
    """DOT: return the lower bound without the query's offset."""
    return f_fma(f_mul(i_to_float(total), row_steps), query_scale, row_offsets)


cdef inline f32v _apply_row_corrections(
    _QuantizerKind quantizer, i32v total, const float* corrections, const _QuantizedQuery* query
) noexcept nogil:
    """Return the lower bounds of LANES rows without the query's offset."""
    cdef f32v clipped_sum_difference, row_offsets = f_load(corrections + TILE_ROWS)
    if quantizer == _DOT:
        return _compute_dot_bound(total, f_load(corrections), row_offsets, f_broadcast(query.scale))
    if quantizer == _SAD:
        clipped_sum_difference = f_sub(f_load(corrections), f_broadcast(query.clipped_sum))
        row_offsets = f_add(row_offsets, f_abs(clipped_sum_difference))
    return f_fma(i_to_float(total), f_broadcast(query.scale), row_offsets)


cdef inline f32v _compute_norm_correction(
    f32v row_steps, f32v row_norms, float max_norm, f32v scaled_error
) noexcept nogil:
    """DOT: return how much each bound tightens if the row's own norm replaces its list's `max_norm`."""
    return f_mul(f_mul(row_steps, scaled_error), f_sub(row_norms, f_broadcast(max_norm)))


cdef inline f32v _compute_dot_upper_bound(
    f32v lower_bound, f32v row_steps, f32v offsets, f32v bound_width, float round_down_factor
) noexcept nogil:
    """DOT: `offsets` is the row's offset plus the query's, that is, both squared norms rounded down."""
    cdef f32v norm_margin = f_broadcast(3 * (1 - round_down_factor))
    return f_fma(offsets, norm_margin, f_fma(row_steps, bound_width, lower_bound))


cdef inline f32v _compute_quantized_upper_bound(
    _QuantizerKind quantizer, float round_down_factor, f32v lower_bound, const float* corrections,
    const _QuantizedQuery* query,
) noexcept nogil:
    """DOT, SAD: return the upper bounds, which add each error that the lower bounds subtract."""
    cdef f32v offsets = f_add(f_load(corrections + TILE_ROWS), f_broadcast(query.offset))
    if quantizer == _DOT:
        return _compute_dot_upper_bound(
            lower_bound, f_load(corrections), offsets, f_broadcast(query.bound_width), round_down_factor
        )
    # The clipped-off parts differ by at most a + b = |a - b| + 2 min(a, b), for clipped sums a and b.
    cdef f32v min_clipped_sum = f_min(f_load(corrections), f_broadcast(query.clipped_sum))
    return f_fma(f_sub(min_clipped_sum, offsets), f_broadcast(2), lower_bound)


cdef inline f32v _compute_jaccard_bound(
    f32v differing_count, const float* corrections, float query_bit_count
) noexcept nogil:
    """BITS: return the odds d / (1 - d) of the Jaccard distance d, times the query's set bits as in its threshold.

    The odds are the number of differing bits over the number of shared set bits.
    """
    cdef f32v total_bit_count = f_add(f_load(corrections), f_broadcast(query_bit_count))
    cdef f32v shared_count = f_mul(f_sub(total_bit_count, differing_count), f_broadcast(0.5))
    # With no shared bit d is 1, or 0 if no bit differs. The bound must stay finite, to pass a threshold of FLOAT_MAX.
    cdef f32v min_shared_count = f_broadcast(2.0 ** -60)
    return f_div(f_mul(differing_count, f_broadcast(max(query_bit_count, 1))), f_max(shared_count, min_shared_count))


cdef inline float _convert_separation_to_bound(
    const _QuantizedRows* rows, float separation, float norm_sum
) noexcept nogil:
    """Return a lower bound on the reduced distance, from a `separation` computed from norms that sum to `norm_sum`."""
    # Rounding to float32 offsets moves the query and each row by less than (1 - round_down_factor) / 2 of their norms.
    separation = max(separation - norm_sum * (1 - rows.round_down_factor), <float>0)
    return separation * separation if rows.is_l2 else separation


cdef inline float _compute_list_bound(
    const _QuantizedRows* rows, Py_ssize_t list_index, const float* offsets, _VectorStats stats, bint has_ball_bounds
) noexcept nogil:
    """Return a lower bound for all rows of a list, from its ball or box and the query's `offsets` from its center."""
    cdef float list_radius = rows.lists[list_index].list_radius
    cdef float query_norm = _convert_to_norm(rows, stats.reduced_norm)
    cdef float separation = query_norm - list_radius
    cdef Py_ssize_t j, stride = round_up_to_lanes(rows.dims)
    cdef const float* box
    cdef f32v offset, to_minimum, to_maximum, to_box, reduced_distance = f_broadcast(0)
    if not has_ball_bounds:
        box = _get_list_box(rows, list_index)
        for j from 0 <= j < rows.dims by LANES:
            offset = f_load(offsets + j)
            to_minimum = f_sub(f_load(box + j), offset)
            to_maximum = f_sub(f_load(box + stride + j), offset)
            to_box = f_max(to_minimum, f_min(to_maximum, f_broadcast(0)))
            reduced_distance = f_accumulate(reduced_distance, to_box, rows.is_l2)
        separation = _convert_to_norm(rows, f_reduce_add(reduced_distance))
    return _convert_separation_to_bound(rows, separation, query_norm + list_radius)


cdef double _bound_row_norms(const _QuantizedRows* rows, Py_ssize_t list_count) noexcept nogil:
    """Return at least the L2 norm of every row or, under L1, the magnitude of each of its coordinates."""
    cdef double center_norm, max_norm = 0
    cdef const double* center
    cdef Py_ssize_t i
    for i in range(list_count):
        center = _get_list_center(rows, i)
        center_norm = sqrt(sum_squares(center, rows.dims)) if rows.is_l2 else find_max_magnitude(center, rows.dims)
        max_norm = max(max_norm, center_norm + rows.lists[i].list_radius)
    return max_norm * rows.round_up_factor
