# Queries far outside the data. The margins of a float32 filter are a fraction of the reduced distance, so from far
# enough away they exceed the differences between the rows. The index therefore searches for a substitute: a nearer
# point that ranks the rows in almost the same order. Refinement still uses the query itself.
#
# With R at least the norm of every embedded row x:
#
# L2    The substitute is s = a q, for a < 1. Then |s - x|**2 = a |q - x|**2 - (a - a**2) |q|**2 + (1 - a) |x|**2, and
#       the last term lies between 0 and R**2.
# L1    Each coordinate is clamped to [-R, R], which takes the same amount off the distance to every row.

cdef double _SUBSTITUTE_ERROR_RATIO = 2.0 ** -47  # for each dimension: float64 rounding, of the query's reduced norm


cdef inline double _get_substitute_norm(double max_row_norm, double relative_tolerance_factor) noexcept nogil:
    """Return the norm at which the filter's margins are about as large as the term R**2."""
    return max(max_row_norm, 1.0) * max(0.5 / sqrt(relative_tolerance_factor - 1), 2.0)


cdef void _substitute_far_query(
    QueryState* state, const Embedding* embedding, double max_row_norm, double substitute_norm
) noexcept nogil:
    """Replace the coordinates, whose L2 norm exceeds `substitute_norm`, and convert the error terms to match."""
    cdef double* coordinates = state.coordinates
    cdef Py_ssize_t j, dims = embedding.dims
    for j in range(embedding.column_count):
        if state.query.values[j] != state.query.values[j]:  # an index may mask that coordinate
            return
    cdef double squared_norm = sum_squares(coordinates, dims), error_ratio = (dims + 8) * _SUBSTITUTE_ERROR_RATIO
    cdef double shrink_factor, half_spread, clamped, excess = 0
    if embedding.is_l2:
        shrink_factor = substitute_norm / sqrt(squared_norm)
        half_spread = max_row_norm * max_row_norm / 2  # update_threshold_from_upper_bound doubles `bound_offset`
        scale_coordinates(coordinates, dims, shrink_factor)
        state.distance_scale *= sqrt(shrink_factor) if state.context.transform == QUADRATIC else shrink_factor
        state.transform_offset = shrink_factor * (state.bound_offset + (1 - shrink_factor) * squared_norm) - half_spread
        state.bound_offset = -half_spread - shrink_factor * _bound_offset_error(state, error_ratio, squared_norm)
        state.embedding_error *= shrink_factor * shrink_factor
        return
    for j in range(dims):
        clamped = min(max(coordinates[j], -max_row_norm), max_row_norm)
        excess += fabs(coordinates[j] - clamped)
        coordinates[j] = clamped
    state.transform_offset = state.bound_offset + excess
    state.bound_offset = -_bound_offset_error(state, error_ratio, excess + dims * max_row_norm)


cdef inline double _bound_offset_error(const QueryState* state, double error_ratio, double reduced_norm) noexcept nogil:
    """Return the error of subtracting `transform_offset`, plus any margin that `bound_offset` holds."""
    return error_ratio * (reduced_norm + fabs(state.bound_offset)) + max(-state.bound_offset, 0.0)


cdef double _bound_unprojected_norms(FilterSpace space, const float[:, ::1] points, float max_residual_norm) except -1:
    """Return at least the embedded norm of each row, from their projections. It is infinite if a residual may be."""
    cdef double squared_norm, max_squared_norm = 0
    cdef Py_ssize_t i, j
    if not max_residual_norm < INFINITY:
        return INFINITY
    with nogil:
        for i in range(points.shape[0]):
            squared_norm = 0
            for j in range(points.shape[1]):
                squared_norm += <double>points[i, j] * points[i, j]
            max_squared_norm = max(max_squared_norm, squared_norm)
    # FilterSpace.bound_residual_norm includes the error of the projection.
    max_squared_norm += <double>max_residual_norm * max_residual_norm
    return sqrt(sum_squares(space.origin, space.embedding.dims)) + sqrt(max_squared_norm)
