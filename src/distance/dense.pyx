# The distance computer for dense rows: exact distances from queries to the rows at given storage positions.
# The general path converts a row to float64 and calls compute_distance. The fast paths give bit-identical results.
# The float path reads numeric rows in place, with a (query, row) pair in each SIMD lane. The mixed path reads float
# rows with categories or NaN in place. The uint8 path uses integer arithmetic. Other short integer rows are converted
# in batches, which take the float or the mixed path.

cdef enum:
    _SIMD_PREFETCH_LINES = 3  # cache lines at the start of each upcoming row, on the float path
    _ROW_PREFETCH_DISTANCE = 4  # rows, on the other paths
    _MAX_UINT8_COLUMNS = 1 << 15  # so that a sum of squared differences fits in int32
    _CONVERSION_BUFFER_VALUES = 2048
    _MAX_CONVERSION_BATCH_SIZE = 16  # rows; a multiple of D_LANES

cdef struct QueryVector:
    double* values  # padded with zeros; for an angular metric, after prepare_angular_vector
    const uint8_t* byte_values  # the input row if its dtype is uint8; else NULL
    double squared_norm  # of `values`, for an angular metric
    bint has_categorical_or_nan  # in this query or in the training rows
    double* expected_differences  # for missing="expected", else NULL; see get_missing_differences
    double* temp_buffer  # two padded rows

cdef struct RowStorage:
    MetricParams metric
    Matrix rows  # by storage position, with padding for a vector load past the end
    const int32_t* row_ids  # the training row at each storage position
    # NULL if there are no duplicates. Those of position p are not indexed, and are stored in the half-open range from
    # duplicate_offsets[p] to duplicate_offsets[p + 1].
    const int32_t* duplicate_offsets

ctypedef const QueryVector* _SharedQuery
ctypedef const QueryVector** _PerRowQuery  # followed by D_LANES - 1 valid entries of padding

ctypedef fused _QuerySource:
    _SharedQuery
    _PerRowQuery


cdef inline const QueryVector* _get_pair_query(_QuerySource queries, Py_ssize_t i) noexcept nogil:
    if _QuerySource is _SharedQuery:
        return queries
    else:
        return queries[i]


cdef inline _QuerySource _slice_queries(_QuerySource queries, Py_ssize_t start) noexcept nogil:
    if _QuerySource is _SharedQuery:
        return queries
    else:
        return queries + start


cdef inline bint read_query(
    const MetricParams* metric, const Matrix* source, Py_ssize_t row, QueryVector* query
) noexcept nogil:
    """Load a row of `source` into `query`. Return whether all of its values are valid for the metric."""
    cdef Py_ssize_t j
    cdef uint32_t in_range_mask = make_prefix_mask(D_LANES)
    cdef double value
    read_row(source, row, query.values)
    for j from 0 <= j < metric.column_count by D_LANES:
        in_range_mask &= d_le(d_abs(d_load(query.values + j)), d_load(metric.max_magnitude + j))
    query.byte_values = <uint8_t*>get_row_pointer(source, row) if source.type_code == b"B" else NULL
    query.has_categorical_or_nan = metric.has_categorical_or_nan
    if in_range_mask != make_prefix_mask(D_LANES):
        query.has_categorical_or_nan = True
        for j in range(metric.column_count):
            value = query.values[j]
            if fabs(value) > metric.max_magnitude[j]:
                return False
            if value != value and metric.missing_distance[j] != metric.missing_distance[j]:  # both are NaN
                return False
    if query.has_categorical_or_nan and query.expected_differences != NULL:
        compute_expected_differences(metric, query.values, query.expected_differences)
    return True


cdef inline const double* get_missing_differences(const MetricParams* metric, const QueryVector* query) noexcept nogil:
    """Return each column's difference if either value is NaN. It applies only with `has_categorical_or_nan`."""
    return metric.missing_distance if query.expected_differences == NULL else query.expected_differences


cdef double compute_row_distance(
    const RowStorage* storage, const QueryVector* query, Py_ssize_t position
) noexcept nogil:
    """The general path, for any metric and dtype."""
    cdef double* row = query.temp_buffer
    cdef double* temp_buffer = row + round_up_to_lanes(storage.metric.column_count)
    read_row(&storage.rows, position, row)
    cdef const double* missing_differences = get_missing_differences(&storage.metric, query)
    return compute_distance(&storage.metric, row, query.values, query.squared_norm, missing_differences, temp_buffer)


cdef inline void _finalize_distances(
    const RowStorage* storage, _QuerySource queries, MetricKind kind, f64v totals, f64v row_squared_norms,
    const int32_t* positions, Py_ssize_t pair_count, double* distances,
) noexcept nogil:
    """Turn the sums of up to D_LANES pairs into distances. May write D_LANES values.

    `row_squared_norms` is read only for COSINE. A pair that may have underflowed or overflowed is recomputed by the
    general path, which rescales it.
    """
    cdef double squared_norms[D_LANES]
    cdef uint32_t unsafe_mask = 0
    cdef Py_ssize_t i
    if kind == EUCLIDEAN and pair_count == 1:
        unsafe_mask = not d_first_lane(totals) >= MIN_SAFE_SUM
        distances[0] = sqrt(d_first_lane(totals))
    elif kind == EUCLIDEAN:
        unsafe_mask = ~d_le(d_broadcast(MIN_SAFE_SUM), totals)
        d_store(distances, d_sqrt(totals))
    else:
        d_store(distances, totals)
    if kind == COSINE:
        unsafe_mask = ~d_le(d_broadcast(MIN_SAFE_SQUARED_NORM), row_squared_norms)
        unsafe_mask |= ~d_le(row_squared_norms, d_broadcast(MAX_SAFE_SQUARED_NORM))
        d_store(squared_norms, row_squared_norms)
        for i in range(pair_count):
            distances[i] = compute_cosine(distances[i], squared_norms[i], _get_pair_query(queries, i).squared_norm)
    elif kind == INNER_PRODUCT:
        for i in range(pair_count):
            distances[i] = negate_dot_product(distances[i])
    unsafe_mask &= make_prefix_mask(pair_count)
    while unsafe_mask:
        i = find_lowest_bit(unsafe_mask)
        unsafe_mask &= unsafe_mask - 1
        distances[i] = compute_row_distance(storage, _get_pair_query(queries, i), positions[i])


cdef inline SummandKind _get_summand_kind(MetricKind kind) noexcept nogil:
    if kind == EUCLIDEAN:
        return SQUARED_DIFF
    return PRODUCT if kind == COSINE or kind == INNER_PRODUCT else ABSOLUTE_DIFF


cdef inline void _compute_distances_simd(
    const RowStorage* storage, _QuerySource queries, const real* rows, MetricKind kind, const double* factor,
    const int32_t* positions, Py_ssize_t pair_count, double* distances,
) noexcept nogil:
    """Compute one distance in each lane. `pair_count` is a compile-time constant: 1 or D_LANES."""
    cdef Py_ssize_t i, column_count = storage.metric.column_count
    cdef const double* query_values[D_LANES]
    cdef const real* row_values[D_LANES]
    for i in range(pair_count):
        row_values[i] = rows + positions[i] * column_count
        query_values[i] = _get_pair_query(queries, i).values
    if kind == CHEBYSHEV:
        for i in range(pair_count):
            distances[i] = _find_max_abs_summand(ABSOLUTE_DIFF, row_values[i], query_values[i], factor, column_count)
        return
    cdef SummandKind summand_kind = _get_summand_kind(kind)
    cdef f64v totals = compute_ordered_sums(summand_kind, row_values, pair_count, query_values, factor, column_count)
    cdef f64v row_squared_norms = totals
    if kind == COSINE:
        row_squared_norms = compute_ordered_sums(SQUARE, row_values, pair_count, query_values, NULL, column_count)
    _finalize_distances(storage, queries, kind, totals, row_squared_norms, positions, pair_count, distances)


cdef inline void _compute_float_distances(
    const RowStorage* storage, _QuerySource queries, const real* rows, MetricKind kind, const double* factor,
    int32_t* positions, Py_ssize_t count, double* distances,
) noexcept nogil:
    """The float path: the same summands as compute_row_distance, without its copy of the row."""
    cdef Py_ssize_t i = 0, j
    cdef bint has_long_rows = storage.metric.column_count > PARTIAL_SUM_COUNT
    # Up to this many remaining pairs are faster one at a time than in a padded vector.
    cdef Py_ssize_t max_tail_count = D_LANES // 2 if has_long_rows else min(2, D_LANES // 2)
    for j in range(D_LANES - 1):
        positions[count + j] = positions[0]
    while count - i > max_tail_count:
        if has_long_rows:
            for j in range(i + D_LANES, min(i + 2 * D_LANES, count)):
                prefetch_row(&storage.rows, positions[j], _SIMD_PREFETCH_LINES)
        _compute_distances_simd(
            storage, _slice_queries(queries, i), rows, kind, factor, positions + i, D_LANES, distances + i
        )
        i += D_LANES
    for j in range(i, count):
        _compute_distances_simd(
            storage, _slice_queries(queries, j), rows, kind, factor, positions + j, 1, distances + j
        )


cdef inline bint _dispatch_float_metric(
    const RowStorage* storage, _QuerySource queries, const real* rows, int32_t* positions, Py_ssize_t count,
    double* distances,
) noexcept nogil:
    """Specialize the float path for the metric, by constant arguments. Return False if it has no specialization."""
    cdef const MetricParams* metric = &storage.metric
    cdef const double* factor = metric.factor if metric.is_scaled else NULL
    cdef bint is_euclidean = metric.kind == EUCLIDEAN or metric.kind == NAN_EUCLIDEAN  # the same without NaN
    if is_euclidean and factor == NULL:
        _compute_float_distances(storage, queries, rows, EUCLIDEAN, NULL, positions, count, distances)
    elif is_euclidean:
        _compute_float_distances(storage, queries, rows, EUCLIDEAN, factor, positions, count, distances)
    elif metric.kind == MANHATTAN:
        _compute_float_distances(storage, queries, rows, MANHATTAN, factor, positions, count, distances)
    elif metric.kind == CHEBYSHEV:
        _compute_float_distances(storage, queries, rows, CHEBYSHEV, factor, positions, count, distances)
    elif metric.kind == COSINE and factor == NULL:
        _compute_float_distances(storage, queries, rows, COSINE, NULL, positions, count, distances)
    elif metric.kind == INNER_PRODUCT:
        _compute_float_distances(storage, queries, rows, INNER_PRODUCT, NULL, positions, count, distances)
    else:
        return False
    return True


cdef inline bint _try_float_path(
    const RowStorage* storage, _QuerySource queries, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    """Return False if the dtype or the metric needs another path. No query may have `has_categorical_or_nan`."""
    cdef const Matrix* rows = &storage.rows
    if rows.type_code == b"d":
        return _dispatch_float_metric(storage, queries, <const double*>rows.data, positions, count, distances)
    if rows.type_code == b"f":
        return _dispatch_float_metric(storage, queries, <const float*>rows.data, positions, count, distances)
    if rows.type_code == b"e":
        return _dispatch_float_metric(storage, queries, <const float16*>rows.data, positions, count, distances)
    return False


cdef inline Py_ssize_t _sum_mixed_row(
    const MetricParams* metric, const QueryVector* query, const real* row, MetricKind kind, double* partial_sums
) noexcept nogil:
    """Write the row's partial sums. For NAN_EUCLIDEAN, return the number of columns where neither value is NaN."""
    cdef const double* missing_differences = get_missing_differences(metric, query)
    cdef Py_ssize_t offset, j, present_count = 0, column_count = metric.column_count
    cdef f64v row_values, summand, total
    for offset from 0 <= offset < PARTIAL_SUM_COUNT by D_LANES:
        total = d_broadcast(0)
        for j from offset <= j < column_count by PARTIAL_SUM_COUNT:
            row_values = d_load_real(row + j)
            summand = compute_difference_vector(metric, row_values, query.values, missing_differences, j)
            summand = d_mask_prefix(summand, min(column_count - j, <Py_ssize_t>D_LANES))
            total = d_add(total, summand if kind == MANHATTAN else d_mul(summand, summand))
            if kind == NAN_EUCLIDEAN:
                row_values = d_sub(row_values, d_load(query.values + j))
                present_count += count_bits(d_le(row_values, row_values) & make_prefix_mask(column_count - j))
        d_store(partial_sums + offset, total)
    return present_count


cdef inline void _compute_mixed_distances(
    const RowStorage* storage, const QueryVector* query, const real* rows, MetricKind kind, const int32_t* positions,
    Py_ssize_t count, double* distances,
) noexcept nogil:
    """The mixed path. `kind` is a compile-time constant: EUCLIDEAN, NAN_EUCLIDEAN, or MANHATTAN for any L1 sum."""
    cdef const MetricParams* metric = &storage.metric
    cdef double partial_sums[D_LANES * PARTIAL_SUM_COUNT]
    cdef double totals[D_LANES]
    cdef Py_ssize_t present_counts[D_LANES]
    cdef Py_ssize_t start, i, lane_count
    cdef const real* row
    memset(partial_sums, 0, sizeof(partial_sums))
    for start from 0 <= start < count by D_LANES:
        lane_count = min(count - start, <Py_ssize_t>D_LANES)
        for i in range(start + D_LANES, min(start + 2 * D_LANES, count)):
            prefetch_row(&storage.rows, positions[i], _SIMD_PREFETCH_LINES)
        for i in range(lane_count):
            row = rows + positions[start + i] * metric.column_count
            present_counts[i] = _sum_mixed_row(metric, query, row, kind, partial_sums + i * PARTIAL_SUM_COUNT)
        d_store(totals, reduce_partial_sums(partial_sums))
        for i in range(lane_count):
            if kind == MANHATTAN:
                distances[start + i] = totals[i] / metric.divisor
            elif totals[i] < MIN_SAFE_SUM:
                distances[start + i] = compute_row_distance(storage, query, positions[start + i])
            elif kind == EUCLIDEAN:
                distances[start + i] = sqrt(totals[i])
            else:
                distances[start + i] = rescale_nan_euclidean(sqrt(totals[i]), metric.column_count, present_counts[i])


cdef bint _dispatch_mixed_metric(
    const RowStorage* storage, const QueryVector* query, const real* rows, const int32_t* positions, Py_ssize_t count,
    double* distances,
) noexcept nogil:
    """Return False if the mixed path has no specialization for the metric."""
    cdef MetricKind kind = storage.metric.kind
    if kind == EUCLIDEAN:
        _compute_mixed_distances(storage, query, rows, EUCLIDEAN, positions, count, distances)
    elif kind == NAN_EUCLIDEAN:
        _compute_mixed_distances(storage, query, rows, NAN_EUCLIDEAN, positions, count, distances)
    elif kind == MANHATTAN or kind == MEAN_ABS_DIFF:
        _compute_mixed_distances(storage, query, rows, MANHATTAN, positions, count, distances)
    else:
        return False
    return True


cdef inline bint _try_mixed_path(
    const RowStorage* storage, const QueryVector* query, const int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    cdef const Matrix* rows = &storage.rows
    if rows.type_code == b"d":
        return _dispatch_mixed_metric(storage, query, <const double*>rows.data, positions, count, distances)
    if rows.type_code == b"f":
        return _dispatch_mixed_metric(storage, query, <const float*>rows.data, positions, count, distances)
    if rows.type_code == b"e":
        return _dispatch_mixed_metric(storage, query, <const float16*>rows.data, positions, count, distances)
    return False


cdef inline bint _supports_uint8_path(const RowStorage* storage, const QueryVector* query) noexcept nogil:
    cdef const MetricParams* metric = &storage.metric
    if storage.rows.type_code != b"B" or query.byte_values == NULL or metric.column_count > _MAX_UINT8_COLUMNS:
        return False
    if metric.is_mismatch_count:
        return True
    if query.has_categorical_or_nan or metric.is_scaled:
        return False
    return metric.kind == EUCLIDEAN or metric.kind == MANHATTAN


cdef inline double _compute_uint8_distance(
    const MetricParams* metric, const uint8_t* row, const uint8_t* query
) noexcept nogil:
    """Sums of small integers are exact in any order, so the result is bit-identical to that of compute_distance."""
    cdef Py_ssize_t j
    cdef int total = 0
    cdef int16_t difference
    if metric.kind == EUCLIDEAN:
        for j in range(metric.column_count):
            difference = row[j] - query[j]
            total += difference * difference
        return sqrt(total)
    if metric.is_mismatch_count:
        for j in range(metric.column_count):
            total += row[j] != query[j]
        return total / metric.divisor
    for j in range(metric.column_count):
        total += abs(row[j] - query[j])
    return total


cdef void _compute_converted_distances(
    const RowStorage* storage, const QueryVector* query, const int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    """Convert batches of rows to float64, and compute their distances. D_LANES rows must fit in the buffer."""
    cdef double values[_CONVERSION_BUFFER_VALUES + MAX_LANES]  # padded for vector loads past the last row
    cdef int32_t batch_positions[_MAX_CONVERSION_BATCH_SIZE + D_LANES]
    cdef Py_ssize_t start, i, column_count = storage.rows.column_count
    cdef Py_ssize_t max_batch_size = _CONVERSION_BUFFER_VALUES // column_count & -D_LANES
    max_batch_size = min(max_batch_size, <Py_ssize_t>_MAX_CONVERSION_BATCH_SIZE)
    cdef RowStorage batch = storage[0]
    batch.rows.data = <char*>values
    batch.rows.type_code = b"d"
    batch.rows.row_bytes = batch.rows.padded_row_bytes = column_count * sizeof(double)
    for start from 0 <= start < count by max_batch_size:
        batch.rows.row_count = min(count - start, max_batch_size)
        for i in range(batch.rows.row_count):
            if start + i + _ROW_PREFETCH_DISTANCE < count:
                prefetch_row(&storage.rows, positions[start + i + _ROW_PREFETCH_DISTANCE], MAX_PREFETCH_LINES)
            convert_row(&storage.rows, positions[start + i], values + i * column_count)
            batch_positions[i] = i
        memset(values + batch.rows.row_count * column_count, 0, MAX_LANES * sizeof(double))
        compute_distances(&batch, query, batch_positions, batch.rows.row_count, distances + start)


cdef void compute_distances(
    const RowStorage* storage, const QueryVector* query, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    """Write the distance from `query` to the row at positions[i] to distances[i].

    Up to D_LANES - 1 entries past `count` are overwritten in both arrays.
    """
    cdef const Matrix* rows = &storage.rows
    cdef const uint8_t* row_bytes
    cdef Py_ssize_t i
    if not query.has_categorical_or_nan and _try_float_path(storage, <_SharedQuery>query, positions, count, distances):
        return
    if _try_mixed_path(storage, query, positions, count, distances):
        return
    cdef bint uses_uint8_path = _supports_uint8_path(storage, query)
    cdef bint has_integer_rows = rows.type_code not in b"dfe"
    cdef bint fits_buffer = D_LANES * rows.column_count <= _CONVERSION_BUFFER_VALUES
    if has_integer_rows and fits_buffer and count > 1 and not uses_uint8_path:
        _compute_converted_distances(storage, query, positions, count, distances)
        return
    for i in range(count):
        if i + _ROW_PREFETCH_DISTANCE < count:
            prefetch_row(rows, positions[i + _ROW_PREFETCH_DISTANCE], MAX_PREFETCH_LINES)
        if uses_uint8_path:
            row_bytes = <const uint8_t*>get_row_pointer(rows, positions[i])
            distances[i] = _compute_uint8_distance(&storage.metric, row_bytes, query.byte_values)
        else:
            distances[i] = compute_row_distance(storage, query, positions[i])


cdef void compute_pair_distances(
    const RowStorage* storage, const QueryVector** queries, bint has_categorical_or_nan, int32_t* positions,
    Py_ssize_t count, double* distances,
) noexcept nogil:
    """Like compute_distances, from queries[i] to the row at positions[i]. `queries` is also overwritten past `count`.

    `has_categorical_or_nan` must be true if it is for any of the queries.
    """
    cdef Py_ssize_t i
    cdef int32_t padded_position[D_LANES + 1]
    for i in range(D_LANES - 1):
        queries[count + i] = queries[0]
    if has_categorical_or_nan or not _try_float_path(storage, <_PerRowQuery>queries, positions, count, distances):
        for i in range(count):
            padded_position[0] = positions[i]
            compute_distances(storage, queries[i], padded_position, 1, distances + i)
