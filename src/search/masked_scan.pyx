# The masked scan: a float32 filter that evaluates the metric column by column, on the stored rows. It takes the queries
# for which an embedding gives only a loose bound: those with NaN, those under the Chebyshev metric, and those that an
# index abandons. It stores nothing: it converts one tile of the rows at a time, for all queries of a group.
#
# A query takes its columns in descending order of their likely difference, and abandons a tile as soon as every
# partial sum is too large (partial distance search; Bei and Gray, 1985).

cdef enum:
    _MASKED_TILE_VECTORS = 8
    _MASKED_TILE_ROWS = _MASKED_TILE_VECTORS * LANES
    # The padding keeps the columns of a tile from competing for the same cache sets.
    _TILE_COLUMN_STRIDE = 2 * _MASKED_TILE_ROWS + MAX_LANES
    _COLUMNS_PER_ABANDON_TEST = 4

cdef float _MAX_MASKED_VALUE = 1e15  # clamping never increases a difference, and keeps float32 squares finite
cdef float _MIN_FAR_VALUE = 64  # the embedding scales a typical row to about 1

cdef enum _MaskedNorm:
    _MASKED_L1
    _MASKED_L2
    _MASKED_MAX  # a row's "sum" is its largest squared difference

cdef struct _QueryColumn:
    # A column in which a query has a value. All numbers are in the units of the embedding.
    int32_t column
    bint is_categorical
    float value
    # For a row's NaN. Categorical: the rule's distance. Far: the summand. Else a value at that distance from `value`.
    float replacement
    float mismatch_distance  # categorical
    float sort_key

cdef struct _MaskedQuery:
    QueryState* state
    _QueryColumn* columns  # the categorical ones, then the far ones, then the other numeric ones
    Py_ssize_t column_count, categorical_count, far_count
    float rounding_error  # the additive part of the error that rounding to float32 causes in a sum
    float offset  # what the query's NaNs add to the reduced distance of every row, minus its `bound_offset`
    float sum_limit_factor, sum_limit_error  # convert the threshold, less `offset`, to a limit on a row's sum
    float reload_threshold  # below it, the query's far columns must be selected again
    double far_offset  # replaces `offset` if there are far columns, and includes what their summands omit

cdef struct MaskedScan:
    const Embedding* embedding
    const double* weights  # each column's factor, in the units of the embedding
    double distance_rounding_error
    _MaskedNorm norm
    bint omits_missing  # NAN_EUCLIDEAN
    float round_down_factor  # covers the rounding of a float32 sum, and the cross term of its `rounding_error`
    float* tile  # for each column, _MASKED_TILE_ROWS values with 0 for NaN, then as many flags: 1 for NaN, else 0
    _MaskedQuery* queries
    _MaskedQuery** selected_queries  # those that scan_masked_rows filters for


cdef bint is_masked_scan_useful(FilterSpace space) except -1:
    """Bit-sliced rows have exact bounds, and a much faster scan."""
    return space.is_norm and not space.embedding_spec.bit_distance


cdef MaskedScan* create_masked_scan(
    FilterSpace space, const ErrorModel* error_model, Py_ssize_t query_count, Scratch scratch
) except NULL nogil:
    cdef MaskedScan* scan = <MaskedScan*>scratch.allocate(sizeof(MaskedScan))
    cdef Py_ssize_t i, column_count = space.metric.column_count
    cdef double* weights = <double*>scratch.allocate_zeros(round_up_to_lanes(column_count) * sizeof(double))
    cdef _QueryColumn* columns = <_QueryColumn*>scratch.allocate(query_count * column_count * sizeof(_QueryColumn))
    for i in range(column_count):
        weights[i] = space.metric.factor[i] * space.embedding.difference_scale
    scan.embedding = &space.embedding
    scan.weights = weights
    scan.distance_rounding_error = error_model.distance_rounding_error
    scan.norm = _MASKED_L2 if space.embedding.is_l2 else _MASKED_L1
    if space.metric.kind == CHEBYSHEV:
        scan.norm = _MASKED_MAX
    scan.omits_missing = space.metric.kind == NAN_EUCLIDEAN
    scan.round_down_factor = 1 / (1 + 2.0 ** -17 + column_count * 2.0 ** -22)
    scan.tile = <float*>scratch.allocate_zeros(column_count * _TILE_COLUMN_STRIDE * sizeof(float))
    scan.queries = <_MaskedQuery*>scratch.allocate(query_count * sizeof(_MaskedQuery))
    scan.selected_queries = <_MaskedQuery**>scratch.allocate(query_count * sizeof(_MaskedQuery*))
    for i in range(query_count):
        scan.queries[i].columns = columns + i * column_count
    return scan


cdef inline float _clamp_masked_value(double value) noexcept nogil:
    return <float>max(min(value, <double>_MAX_MASKED_VALUE), <double>-_MAX_MASKED_VALUE)


cdef int _compare_query_columns(const void* left, const void* right) noexcept nogil:
    """Order categorical columns before numeric ones, and each kind by descending `sort_key`."""
    cdef const _QueryColumn* first = <const _QueryColumn*>left
    cdef const _QueryColumn* second = <const _QueryColumn*>right
    if first.is_categorical != second.is_categorical:
        return -1 if first.is_categorical else 1
    return <int>(first.sort_key < second.sort_key) - <int>(first.sort_key > second.sort_key)


cdef inline double _reduce_difference(double difference, bint is_l2) noexcept nogil:
    return difference * difference if is_l2 else fabs(difference)


cdef void _select_far_columns(const MaskedScan* scan, _MaskedQuery* query, double missing_sum) noexcept nogil:
    """Find the columns in which the query is so far from the rows that a float32 sum could not rank them."""
    cdef const QueryState* state = query.state
    cdef const MetricParams* metric = &state.context.storage.metric
    cdef const double* missing_differences = get_missing_differences(metric, &state.query)
    cdef _QueryColumn* columns = query.columns + query.categorical_count
    cdef Py_ssize_t i, j, far_count = 0, numeric_count = query.column_count - query.categorical_count
    cdef double far_sum = 0, near_sum = 0, omitted, summand, limit = get_float64_threshold(state)
    cdef bint is_l2 = scan.embedding.is_l2
    query.far_count = 0
    query.reload_threshold = -INFINITY
    if metric.kind in (CHEBYSHEV, MINKOWSKI, NAN_EUCLIDEAN):
        return
    for i in range(numeric_count):
        if columns[i].sort_key >= _MAX_MASKED_VALUE:  # the value is clamped
            return
        if columns[i].sort_key > _MIN_FAR_VALUE:
            far_count += 1
            far_sum += _reduce_difference(columns[i].value, is_l2)
        else:
            near_sum += _reduce_difference(columns[i].value, is_l2)
    if far_count == 0 or 2 * limit < far_sum:  # in the second case the neighbors are far from the center too
        return
    if not limit < FLOAT_MAX:
        query.reload_threshold = state.threshold
        return
    query.reload_threshold = min(<float>(far_sum / 4), state.threshold)
    query.far_count = far_count
    query.far_offset = missing_sum * scan.round_down_factor - (state.bound_offset + scan.distance_rounding_error)
    query.rounding_error = near_sum * get_frame_error_ratio(is_l2)
    for i in range(far_count):
        j = columns[i].column
        omitted = _reduce_difference((state.query.values[j] - scan.embedding.center[j]) * scan.weights[j], is_l2)
        query.far_offset += omitted
        summand = -omitted
        if missing_differences[j] == missing_differences[j]:
            summand += _reduce_difference(
                min(missing_differences[j] * scan.embedding.difference_scale, <double>_MAX_MASKED_VALUE), is_l2
            )
        columns[i].replacement = summand - fabs(summand) * _get_far_error_ratio(scan)


cdef inline float _get_far_error_ratio(const MaskedScan* scan) noexcept nogil:
    """Return the margin of a far column's summand, which may be negative, as a fraction of its magnitude."""
    return 4 * (1 - scan.round_down_factor)


cdef void load_masked_query(const MaskedScan* scan, QueryState* state, _MaskedQuery* query) noexcept nogil:
    cdef const MetricParams* metric = &state.context.storage.metric
    cdef const Embedding* embedding = scan.embedding
    cdef const double* values = state.query.values
    cdef const double* missing_differences = get_missing_differences(metric, &state.query)
    cdef double missing_sum = 0, reduced_norm = 0, missing_difference
    cdef _QueryColumn* entry
    cdef Py_ssize_t j
    state.collector.refinement_budget = UNLIMITED_BUDGET
    query.state = state
    query.column_count = query.categorical_count = 0
    for j in range(metric.column_count):
        missing_difference = missing_differences[j] * embedding.difference_scale
        if missing_difference != missing_difference:  # neither a row nor the query can have NaN in this column
            missing_difference = 0
        missing_difference = _clamp_masked_value(missing_difference)
        if values[j] != values[j]:
            missing_sum += _reduce_difference(missing_difference, embedding.is_l2)
            continue
        entry = query.columns + query.column_count
        query.column_count += 1
        entry.column = j
        entry.is_categorical = metric.categorical_mask[j] != 0
        entry.value = _clamp_masked_value((values[j] - embedding.center[j]) * scan.weights[j])
        entry.mismatch_distance = _clamp_masked_value(scan.weights[j])
        if entry.is_categorical:
            query.categorical_count += 1
            entry.replacement = missing_difference
            entry.sort_key = entry.mismatch_distance
        else:
            entry.replacement = entry.value + missing_difference
            entry.sort_key = fabsf(entry.value)
            reduced_norm += _reduce_difference(entry.value, embedding.is_l2)
    qsort(query.columns, query.column_count, sizeof(_QueryColumn), _compare_query_columns)
    query.rounding_error = reduced_norm * get_frame_error_ratio(embedding.is_l2)
    # The inverse of _append_masked_rows. The second `round_down_factor` covers the rounding of the limit itself.
    cdef double inverse_factor = 1 / (<double>scan.round_down_factor * scan.round_down_factor)
    query.sum_limit_error = query.rounding_error * inverse_factor
    if scan.omits_missing:
        inverse_factor *= <double>query.column_count / metric.column_count
    elif scan.norm == _MASKED_MAX:
        inverse_factor /= metric.column_count
        missing_sum = 0
    query.sum_limit_factor = inverse_factor
    # The threshold omits `bound_offset`, so the bounds must too. Its margin for the exact distance has to remain.
    query.offset = missing_sum * scan.round_down_factor - (state.bound_offset + scan.distance_rounding_error)
    _select_far_columns(scan, query, missing_sum)


cdef void _load_masked_tile(
    const MaskedScan* scan, const Matrix* stored_rows, Py_ssize_t position, Py_ssize_t row_count, double* row
) noexcept nogil:
    """Convert `row_count` rows from `position` on. `row` is a temporary buffer."""
    cdef Py_ssize_t i, j, column_count = stored_rows.column_count
    cdef const double* center = scan.embedding.center
    cdef const double* weights = scan.weights
    cdef float* tile
    cdef f32v values, clamped, zero = f_broadcast(0)
    for i in range(row_count):
        read_row(stored_rows, position + i, row)
        for j from 0 <= j < column_count by D_LANES:
            d_store(row + j, d_mul(d_sub(d_load(row + j), d_load(center + j)), d_load(weights + j)))
        for j in range(column_count):
            scan.tile[j * _TILE_COLUMN_STRIDE + i] = <float>row[j]
    for j in range(column_count):
        tile = scan.tile + j * _TILE_COLUMN_STRIDE
        for i from 0 <= i < _MASKED_TILE_ROWS by LANES:
            values = f_load(tile + i)
            clamped = f_max(f_min(values, f_broadcast(_MAX_MASKED_VALUE)), f_broadcast(-_MAX_MASKED_VALUE))
            f_store(tile + i, f_select_le(values, values, clamped, zero))
            f_store(tile + _MASKED_TILE_ROWS + i, f_select_le(values, values, zero, f_broadcast(1)))


cdef inline const float* _get_tile_column(const MaskedScan* scan, const _QueryColumn* entry) noexcept nogil:
    return scan.tile + <Py_ssize_t>entry.column * _TILE_COLUMN_STRIDE


cdef inline f32v _accumulate_difference(f32v total, f32v difference, _MaskedNorm norm) noexcept nogil:
    if norm == _MASKED_MAX:
        return f_max(total, f_mul(difference, difference))
    return f_accumulate(total, difference, norm == _MASKED_L2)


cdef void _sum_far_columns(const MaskedScan* scan, const _MaskedQuery* query, float* sums) noexcept nogil:
    """Sum (q - x)**2 - q**2, or |q - x| - |q|, in a form whose error is relative to x. Each summand is rounded down."""
    cdef const _QueryColumn* entry
    cdef const float* values
    cdef f32v row_values, summand, magnitude, twice_query, zero = f_broadcast(0)
    cdef Py_ssize_t i, j
    memset(sums, 0, _MASKED_TILE_ROWS * sizeof(float))
    for j in range(query.far_count):
        entry = query.columns + query.categorical_count + j
        values = _get_tile_column(scan, entry)
        twice_query = f_broadcast(2 * fabsf(entry.value))
        for i from 0 <= i < _MASKED_TILE_ROWS by LANES:
            row_values = f_mul(f_load(values + i), f_broadcast(1 if entry.value > 0 else -1))
            magnitude = f_abs(row_values)
            summand = f_sub(row_values, twice_query)
            if scan.norm == _MASKED_L2:
                summand = f_mul(summand, row_values)
                magnitude = f_mul(magnitude, f_add(magnitude, twice_query))
            else:
                summand = f_max(summand, f_sub(zero, row_values))
            summand = f_fma(magnitude, f_broadcast(-_get_far_error_ratio(scan)), summand)
            summand = f_select_le(f_load(values + _MASKED_TILE_ROWS + i), zero, summand, f_broadcast(entry.replacement))
            f_store(sums + i, f_add(f_load(sums + i), summand))


cdef inline void _accumulate_masked_column(
    const MaskedScan* scan, const _QueryColumn* entry, bint is_categorical, _MaskedNorm norm, f32v* sums
) noexcept nogil:
    cdef const float* values = _get_tile_column(scan, entry)
    cdef const float* flags = values + _MASKED_TILE_ROWS
    cdef f32v difference, zero = f_broadcast(0)
    cdef f32v query_value = f_broadcast(entry.value), replacement = f_broadcast(entry.replacement)
    cdef Py_ssize_t v
    if is_categorical:
        for v in range(_MASKED_TILE_VECTORS):
            difference = f_abs(f_sub(f_load(values + v * LANES), query_value))
            difference = f_select_le(difference, zero, zero, f_broadcast(entry.mismatch_distance))
            difference = f_select_le(f_load(flags + v * LANES), zero, difference, replacement)
            sums[v] = _accumulate_difference(sums[v], difference, norm)
    else:
        for v in range(_MASKED_TILE_VECTORS):
            difference = f_sub(f_fma(f_load(flags + v * LANES), replacement, f_load(values + v * LANES)), query_value)
            sums[v] = _accumulate_difference(sums[v], difference, norm)


cdef inline bint _accumulate_masked_columns(
    const MaskedScan* scan, const _QueryColumn* columns, Py_ssize_t count, bint is_categorical, _MaskedNorm norm,
    float sum_limit, f32v* sums,
) noexcept nogil:
    """Add columns of one kind to `sums`. Return False as soon as all of those exceed `sum_limit`.

    `is_categorical` and `norm` must be compile-time constants: a branch on either makes the compiler spill `sums`.
    """
    cdef Py_ssize_t start, j, v
    cdef f32v min_sums
    for start from 0 <= start < count by _COLUMNS_PER_ABANDON_TEST:
        for j from start <= j < min(start + _COLUMNS_PER_ABANDON_TEST, count):
            _accumulate_masked_column(scan, columns + j, is_categorical, norm, sums)
        min_sums = sums[0]
        for v in range(1, _MASKED_TILE_VECTORS):
            min_sums = f_min(min_sums, sums[v])
        if not f_le(min_sums, f_broadcast(sum_limit)):
            return False
    return True


cdef inline f32v _rescale_to_all_columns(
    const MaskedScan* scan, const _MaskedQuery* query, Py_ssize_t row_offset, f32v sums
) noexcept nogil:
    """NAN_EUCLIDEAN: multiply by the number of columns over the number in which both rows have a value."""
    cdef f32v flags, present_counts = f_broadcast(query.column_count)
    cdef Py_ssize_t j
    for j in range(query.column_count):
        flags = f_load(_get_tile_column(scan, query.columns + j) + _MASKED_TILE_ROWS + row_offset)
        present_counts = f_sub(present_counts, flags)
    cdef f32v ratios = f_div(f_broadcast(scan.embedding.column_count), f_max(present_counts, f_broadcast(1)))
    # With no such column the distance is infinite. The bound must stay finite, to pass a threshold of FLOAT_MAX.
    return f_select_le(present_counts, f_broadcast(0), f_broadcast(FLOAT_MAX), f_mul(sums, ratios))


cdef int _append_masked_rows(
    const MaskedScan* scan, const _MaskedQuery* query, const float* sums, float sum_limit, Py_ssize_t position,
    Py_ssize_t row_count,
) except -1 nogil:
    """Turn the sums of a tile into lower bounds, and append the rows that pass."""
    cdef QueryState* state = query.state
    cdef Py_ssize_t i, effective_k = state.context.effective_k
    cdef f32v bounds
    cdef uint32_t mask
    for i from 0 <= i < row_count by LANES:
        bounds = f_load(sums + i)
        if not f_le(bounds, f_broadcast(sum_limit)):
            continue
        bounds = f_fma(bounds, f_broadcast(scan.round_down_factor), f_broadcast(-query.rounding_error))
        if scan.omits_missing:
            bounds = _rescale_to_all_columns(scan, query, i, bounds)
        elif scan.norm == _MASKED_MAX:
            bounds = f_mul(bounds, f_broadcast(scan.embedding.column_count))
        bounds = f_min(f_add(bounds, f_broadcast(query.offset)), f_broadcast(FLOAT_MAX))
        mask = f_le(bounds, f_broadcast(state.threshold))
        if query.far_count:  # a float32 bound cannot hold the result of the test, so the row must be refined
            bounds = f_broadcast(0)
            mask = f_le(f_load(sums + i), f_broadcast(sum_limit))
        mask &= make_prefix_mask(row_count - i)
        if state.context.has_conditions:
            mask = select_allowed_lanes(state, position + i, mask)
        append_candidates(state, bounds, position + i, mask)
        # There are no upper bounds, but the lower bounds are so tight that early refinement is cheap.
        if state.candidate_count >= state.context.candidate_capacity or state.candidate_count > 2 * effective_k > 0:
            refine_best_candidates(state)
    return 0


cdef inline float _get_far_sum_limit(const MaskedScan* scan, const _MaskedQuery* query) noexcept nogil:
    cdef double limit = get_float64_threshold(query.state) - query.far_offset + query.rounding_error
    return <float>(limit + fabs(limit) * _get_far_error_ratio(scan))


cdef inline int _filter_masked_tile(
    const MaskedScan* scan, const _MaskedQuery* query, Py_ssize_t position, Py_ssize_t row_count, _MaskedNorm norm
) except -1 nogil:
    cdef f32v sums[_MASKED_TILE_VECTORS]
    cdef float stored_sums[_MASKED_TILE_ROWS]
    cdef Py_ssize_t v, numeric_start = query.categorical_count + query.far_count
    cdef Py_ssize_t numeric_count = query.column_count - numeric_start
    cdef const _QueryColumn* numeric_columns = query.columns + numeric_start
    # A larger sum gives a bound above the threshold.
    cdef float sum_limit = (query.state.threshold - query.offset) * query.sum_limit_factor + query.sum_limit_error
    for v in range(_MASKED_TILE_VECTORS):
        sums[v] = f_broadcast(0)
    if query.far_count:  # these summands may be negative, so they must precede every test
        sum_limit = _get_far_sum_limit(scan, query)
        _sum_far_columns(scan, query, stored_sums)
        for v in range(_MASKED_TILE_VECTORS):
            sums[v] = f_load(stored_sums + v * LANES)
    if not _accumulate_masked_columns(scan, query.columns, query.categorical_count, True, norm, sum_limit, sums):
        return 0
    if not _accumulate_masked_columns(scan, numeric_columns, numeric_count, False, norm, sum_limit, sums):
        return 0
    for v in range(_MASKED_TILE_VECTORS):
        f_store(stored_sums + v * LANES, sums[v])
    return _append_masked_rows(scan, query, stored_sums, sum_limit, position, row_count)


cdef int scan_masked_rows(
    const MaskedScan* scan, Py_ssize_t start_position, Py_ssize_t position_count, Py_ssize_t query_count
) except -1 nogil:
    """Filter a range of the stored rows for the first `query_count` of `scan.selected_queries`."""
    cdef QueryState* first_state = scan.selected_queries[0].state
    cdef SearchContext* context = first_state.context
    cdef _MaskedQuery* query
    cdef Py_ssize_t position, row_count, stop = start_position + position_count
    for position from start_position <= position < stop by _MASKED_TILE_ROWS:
        row_count = min(stop - position, <Py_ssize_t>_MASKED_TILE_ROWS)
        _load_masked_tile(scan, &context.storage.rows, position, row_count, first_state.query.temp_buffer)
        for query in scan.selected_queries[:query_count]:
            if query.state.threshold < query.reload_threshold:
                load_masked_query(scan, query.state, query)
            if scan.norm == _MASKED_L2:  # a literal, so that each inlined call is specialized for one norm
                _filter_masked_tile(scan, query, position, row_count, _MASKED_L2)
            elif scan.norm == _MASKED_L1:
                _filter_masked_tile(scan, query, position, row_count, _MASKED_L1)
            else:
                _filter_masked_tile(scan, query, position, row_count, _MASKED_MAX)
        record_work(context, (query_count + _MASKED_TILE_ROWS // 2) * scan.embedding.column_count)
    context.scanned_count += query_count * position_count
    return 0
