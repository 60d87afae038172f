# The pruning threshold: the largest lower bound that a row of the result can have, allowing for all rounding.
# It comes from the exact k-th distance (or the radius), or from the upper bounds of k rows that are not yet refined.

cdef float UNDERFLOW_MARGIN = 1e-30  # added to every threshold, because float32 sums underflow near 0


cdef inline void tighten_threshold(QueryState* state, double threshold) noexcept nogil:
    state.threshold = <float>min(<double>state.threshold, max(threshold, 0.0) + UNDERFLOW_MARGIN)


cdef inline double get_query_error(const QueryState* state, bint is_l2) noexcept nogil:
    """Return the additive part of the error that rounding, in the embedding and in the exact distance, can cause.

    It is a reduced distance, and holds for a query that `preserves_order`.
    """
    # (d + e)**2 <= (1 + r) d**2 + 2 e**2 / r for any r <= 1. `cross_term_factor` is 2 / r, for an r that is part of
    # `relative_tolerance_factor`.
    cdef double error = state.embedding_error
    error = error * state.context.cross_term_factor if is_l2 else sqrt(error)
    return error - state.bound_offset


cdef inline float get_max_residual_distance(const QueryState* state, float row_residual_norm) noexcept nogil:
    """Return the most that a projection omits from the reduced distance to a row, by the triangle inequality."""
    cdef float norm_sum = state.residual_norm + row_residual_norm
    return norm_sum * norm_sum


cdef inline void update_threshold_from_upper_bound(QueryState* state, double upper_bound) noexcept nogil:
    """Lower the threshold, given `effective_k` rows with reduced distances up to `upper_bound` times the tolerance.

    The query must preserve order. No row with a larger reduced distance can then be in the result, so this needs no
    exact distance.
    """
    # The tolerance applies once to `upper_bound`, once from those rows' reduced distances to their exact distances,
    # and once from an exact distance back to the lower bound of another row. The last two steps each add the query's
    # error.
    cdef double tolerance = state.context.relative_tolerance_factor
    cdef double widened = upper_bound + 2 * get_query_error(state, state.context.is_l2)
    tighten_threshold(state, widened * tolerance * tolerance * tolerance)


cdef inline double add_error_margin(const QueryState* state, double reduced_distance) noexcept nogil:
    """Return the largest value that rounding can turn `reduced_distance` into, or can have produced it from."""
    cdef double displacement = sqrt(state.embedding_error)
    cdef double widened = max(reduced_distance, 0.0)
    widened = (sqrt(widened) + displacement) ** 2 if state.context.is_l2 else widened + displacement
    return widened * state.context.relative_tolerance_factor


cdef inline double _to_reduced_distance(double distance, DistanceTransform transform, double scale) noexcept nogil:
    """Return the largest reduced distance of a row whose metric distance is `distance`."""
    if transform == ODDS:
        return scale * distance / (1 - distance) if distance < 1 else INFINITY
    cdef double scaled = distance * scale
    if transform == AFFINE:
        return 2 + scaled
    return scaled * scaled if transform == QUADRATIC else scaled


cdef void update_threshold_from_collector(QueryState* state) noexcept nogil:
    """Lower the threshold to the largest lower bound that a row tied with `worst_neighbor` can have."""
    cdef SearchContext* context = state.context
    cdef double worst_distance = state.collector.worst_neighbor.distance
    cdef double reduced_distance = _to_reduced_distance(worst_distance, context.transform, state.distance_scale)
    reduced_distance -= state.transform_offset
    reduced_distance = reduced_distance * context.relative_tolerance_factor - state.bound_offset
    tighten_threshold(state, add_error_margin(state, reduced_distance))


cdef inline double get_interior_threshold(const QueryState* state) noexcept nogil:
    """Return an upper bound up to which a row is within the radius and may be counted unrefined, or -infinity."""
    cdef const SearchContext* context = state.context
    if context.interior_counts == NULL or not state.preserves_order or state.query.has_categorical_or_nan:
        return -INFINITY
    # The inverse of update_threshold_from_upper_bound, whose margin covers both steps to an exact distance.
    cdef double radius = state.collector.worst_neighbor.distance, tolerance = context.relative_tolerance_factor
    cdef double reduced_radius = min(_to_reduced_distance(radius, context.transform, state.distance_scale), FLOAT_MAX)
    cdef double error = 2 * get_query_error(state, context.is_l2) + UNDERFLOW_MARGIN
    return reduced_radius / (tolerance * tolerance * tolerance) - error


cdef inline void start_query(QueryState* state, KernelRequest request, Py_ssize_t query_index) noexcept nogil:
    """Reset the state for a query whose `distance_scale`, `embedding_error` and `bound_offset` are already set."""
    state.query_index = query_index
    state.candidate_count = 0
    state.threshold = FLOAT_MAX
    request.start_collector(&state.collector, query_index)
    if state.collector.worst_neighbor.distance < INFINITY:
        update_threshold_from_collector(state)
