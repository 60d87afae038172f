# Queries for which the index's filter does not prune: those far from all rows, or outside a projection's subspace.
#
# Each query has a budget of refinements. If it exceeds that, the index abandons it (refine_best_candidates), and a
# slower filter with a tighter bound searches it again, within the k-th distance found so far.

cdef enum:
    _MIN_REFINEMENT_BUDGET = 256
    _BUDGET_PER_NEIGHBOR = 16
    # The cost of the masked scan, in refinements: one for this many rows of each query, and this many to convert a row.
    _MASKED_ROWS_PER_REFINEMENT = 16
    _REFINEMENTS_PER_CONVERTED_ROW = 2
    # A projection of wide rows is loose for a few ordinary queries too, which would each pay for converting all rows.
    _MIN_WIDE_COLUMNS = 256
    _PROJECTION_BUDGET_FACTOR = 8
    _MIN_RESIDUAL_RATIO = 4  # of a query's residual norm to the rows' largest; below it, upper bounds prune better


cdef inline int64_t get_min_refinement_budget(const SearchContext* context) noexcept nogil:
    return _MIN_REFINEMENT_BUDGET + _BUDGET_PER_NEIGHBOR * context.effective_k


cdef inline int64_t _get_masked_scan_budget(
    const SearchContext* context, Py_ssize_t row_count, Py_ssize_t query_count, bint has_projection
) noexcept nogil:
    """Return a budget that costs as much as the masked scan, or several times that for projected wide rows."""
    cdef int64_t conversion_cost = _REFINEMENTS_PER_CONVERTED_ROW * row_count // query_count
    cdef int64_t scan_cost = row_count // _MASKED_ROWS_PER_REFINEMENT + conversion_cost
    if has_projection and context.storage.metric.column_count >= _MIN_WIDE_COLUMNS:
        scan_cost *= _PROJECTION_BUDGET_FACTOR
    return get_min_refinement_budget(context) + scan_cost


cdef inline void restart_query(QueryState* state) noexcept nogil:
    """Prepare an abandoned query for another filter. The k-th distance so far becomes its radius."""
    cdef Collector* collector = &state.collector
    reset_collector(collector, collector.worst_neighbor.distance, collector.row_filter)
    state.candidate_count = 0
    state.threshold = FLOAT_MAX
    update_threshold_from_collector(state)


cdef inline double get_float64_threshold(const QueryState* state) noexcept nogil:
    """Return the pruning threshold for bounds whose relative errors are those of float64. Requires a linear embedding.

    The metric must not be MINKOWSKI, whose powers have larger errors.
    """
    cdef const SearchContext* context = state.context
    cdef double tolerance = 1 + (2 * context.storage.metric.column_count + 16) * 2.0 ** -50
    cdef double distance = state.collector.worst_neighbor.distance
    cdef double threshold = _to_reduced_distance(distance, context.transform, state.distance_scale) * tolerance
    return threshold - state.bound_offset + UNDERFLOW_MARGIN


cdef inline void _add_residual_offset(
    QueryState* state, FilterSpace space, float max_row_residual_norm
) noexcept nogil:
    """Add the distance from a projected query to the subspace, less that of the farthest row, to `bound_offset`."""
    cdef double residual_norm = state.residual_norm, relative_error = space.embedding_relative_error
    if not residual_norm > _MIN_RESIDUAL_RATIO * max_row_residual_norm or state.query.has_categorical_or_nan:
        return
    # bound_residual_norm added 2 e |x|**2 for an error that can have either sign.
    cdef double squared_norm = residual_norm * residual_norm + sum_squares(state.coordinates, space.dims)
    cdef double min_squared_residual = residual_norm * residual_norm - 5 * relative_error * squared_norm
    min_squared_residual -= 2 * UNDERFLOW_MARGIN
    if not min_squared_residual > 0:
        return
    cdef double residual_difference = sqrt(min_squared_residual) * (1 - relative_error) - max_row_residual_norm
    residual_difference -= sqrt(state.embedding_error)
    if residual_difference > 0:
        state.bound_offset += residual_difference * residual_difference
        state.preserves_order = False  # an upper bound already includes the residuals
