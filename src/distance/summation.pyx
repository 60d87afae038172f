# The fixed summation order that makes distances reproducible. Column j is added to partial sum j % 8, and the eight
# partial sums are then added pairwise: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). Every vector width up to eight can
# follow this order, and a zero summand changes nothing, so padded and sparse rows give bit-identical sums.
# These functions read up to seven values past the end of a row.

cdef enum:
    PARTIAL_SUM_COUNT = 8
    _MAX_PARTIAL_VECTORS = 4  # D_LANES is at least 2

cdef extern from *:
    enum:
        PARTIAL_VECTORS "(8 / D_LANES)"  # the number of vectors that hold the partial sums

cdef enum SummandKind:  # x is the row, and q the query
    SQUARED_DIFF  # ((x - q) * factor)**2
    ABSOLUTE_DIFF  # |(x - q) * factor|
    PRODUCT  # x * q
    SQUARE  # x**2
    VALUE  # x


cdef inline f64v compute_summand(
    SummandKind kind, const real* row, const double* query, const double* factor, Py_ssize_t column,
    bint subtract_via_fma=False,
) noexcept nogil:
    """Return the summands of D_LANES columns from `column`. A NULL `factor` stands for all ones.

    `subtract_via_fma` is for callers that saturate the addition ports, as conversion from float32 does.
    """
    cdef f64v value = d_load_real(row + column)
    if kind == SQUARED_DIFF or kind == ABSOLUTE_DIFF:
        if subtract_via_fma:
            value = d_sub_via_fma(value, d_load(query + column))
        else:
            value = d_sub(value, d_load(query + column))
        if factor != NULL:
            value = d_mul(value, d_load(factor + column))
    if kind == PRODUCT:
        return d_mul(value, d_load(query + column))
    if kind == ABSOLUTE_DIFF:
        return d_abs(value)
    return value if kind == VALUE else d_mul(value, value)


cdef inline f64v _add_pairwise(const f64v* totals) noexcept nogil:
    if PARTIAL_VECTORS == 1:
        return totals[0]
    if PARTIAL_VECTORS == 2:
        return d_add(totals[0], totals[1])
    return d_add(d_add(totals[0], totals[1]), d_add(totals[2], totals[3]))


cdef inline f64v _reduce_each_pair(const f64v* partial_sums, Py_ssize_t pair_count) noexcept nogil:
    return d_reduce_add_each(partial_sums) if pair_count > 1 else d_broadcast(d_reduce_add(partial_sums[0]))


cdef inline f64v compute_ordered_sums(
    SummandKind kind, const real** rows, Py_ssize_t pair_count, const double** queries, const double* factor,
    Py_ssize_t column_count,
) noexcept nogil:
    """Return the sum for (rows[i], queries[i]) in lane i. `pair_count` is a compile-time constant: 1 or D_LANES."""
    cdef f64v partial_sums[PARTIAL_VECTORS][D_LANES]
    cdef f64v totals[_MAX_PARTIAL_VECTORS]
    cdef f64v summand
    cdef Py_ssize_t start = 0, i, v, column
    if column_count <= D_LANES:
        for i in range(pair_count):
            summand = compute_summand(kind, rows[i], queries[i], factor, 0)
            partial_sums[0][i] = d_mask_prefix(summand, column_count)
        return _reduce_each_pair(partial_sums[0], pair_count)
    for v in range(PARTIAL_VECTORS):
        for i in range(pair_count):
            partial_sums[v][i] = d_broadcast(0)
    while start + PARTIAL_SUM_COUNT < column_count:
        for v in range(PARTIAL_VECTORS):
            column = start + v * D_LANES
            for i in range(pair_count):
                summand = compute_summand(kind, rows[i], queries[i], factor, column, real is not double)
                partial_sums[v][i] = d_add(partial_sums[v][i], summand)
        start += PARTIAL_SUM_COUNT
    for v in range(PARTIAL_VECTORS):
        column = start + v * D_LANES
        for i in range(pair_count):
            summand = compute_summand(kind, rows[i], queries[i], factor, column)
            partial_sums[v][i] = d_add(partial_sums[v][i], d_mask_prefix(summand, column_count - column))
        totals[v] = _reduce_each_pair(partial_sums[v], pair_count)
    return _add_pairwise(totals)


cdef inline f64v reduce_partial_sums(const double* partial_sums) noexcept nogil:
    """Given D_LANES consecutive sets of PARTIAL_SUM_COUNT partial sums, return the total of set i in lane i."""
    cdef f64v vectors[D_LANES]
    cdef f64v totals[_MAX_PARTIAL_VECTORS]
    cdef Py_ssize_t i, v
    for v in range(PARTIAL_VECTORS):
        for i in range(D_LANES):
            vectors[i] = d_load(partial_sums + i * PARTIAL_SUM_COUNT + v * D_LANES)
        totals[v] = d_reduce_add_each(vectors)
    return _add_pairwise(totals)


cdef inline double compute_ordered_sum(
    SummandKind kind, const real* row, const double* query, const double* factor, Py_ssize_t column_count
) noexcept nogil:
    return d_first_lane(compute_ordered_sums(kind, &row, 1, &query, factor, column_count))


cdef double sum_values(const double* values, Py_ssize_t count) noexcept nogil:
    return compute_ordered_sum(VALUE, values, NULL, NULL, count)


cdef double sum_squares(const double* values, Py_ssize_t count) noexcept nogil:
    return compute_ordered_sum(SQUARE, values, NULL, NULL, count)


cdef double sum_products(const double* left, const double* right, Py_ssize_t count) noexcept nogil:
    return compute_ordered_sum(PRODUCT, left, right, NULL, count)


cdef inline double _find_max_abs_summand(
    SummandKind kind, const real* row, const double* query, const double* factor, Py_ssize_t column_count
) noexcept nogil:
    cdef Py_ssize_t column, tail_start = (column_count - 1) & -D_LANES
    cdef f64v tail = compute_summand(kind, row, query, factor, tail_start)
    cdef f64v maximum = d_abs(d_mask_prefix(tail, column_count - tail_start))
    for column from 0 <= column < tail_start by D_LANES:
        maximum = d_max(maximum, d_abs(compute_summand(kind, row, query, factor, column)))
    return d_reduce_max(maximum)


cdef inline double find_max_magnitude(const double* values, Py_ssize_t count) noexcept nogil:
    return _find_max_abs_summand(VALUE, values, NULL, NULL, count)


cdef int rescale_by_power_of_two(double* values, Py_ssize_t count) noexcept nogil:
    """Divide `values` by the power of two that brings the largest magnitude into [0.5, 1). Return its exponent."""
    cdef int exponent = 0
    cdef Py_ssize_t j
    cdef double max_magnitude = find_max_magnitude(values, count)
    if 0 < max_magnitude < INFINITY:
        frexp(max_magnitude, &exponent)
        for j in range(count):
            values[j] = ldexp(values[j], -exponent)
    return exponent
