# The second filter of a cascade. The micro-kernel sees only a few principal components of each row. A row that passes
# is then compared in all of its embedded coordinates, and only one that passes again becomes a candidate.
#
# These full codes are stored row by row, because the survivors are scattered. A row has 8 bits for each coordinate and
# a query 16. The distance between the two quantized vectors follows from one integer dot product, and by the triangle
# inequality it differs from the true distance by at most the sum of their measured errors. That gives upper bounds
# too, which the principal components alone cannot.

cdef enum:
    _FULL_CODE_MULTIPLE = 2 * MAX_LANES  # codes are padded with zeros to a multiple of this
    _MAX_FULL_ROW_CODE = 127
    _MAX_FULL_QUERY_CODE = 32767
    _FULL_CODE_BATCH_SIZE = 4  # rows that share each load of a query
    _INITIAL_SURVIVORS_PER_NEIGHBOR = 2

cdef struct _FullCodeHeader:
    # Precedes the codes of a vector v, whose quantized value v' is `step` times those.
    double squared_norm  # of v'
    float step
    float error  # at least |v - v'|

cdef struct _FullCodes:
    # Vectors at a fixed stride, each a _FullCodeHeader followed by `code_count` codes.
    char* data
    Py_ssize_t stride, dims, code_count
    float max_code

cdef struct _CascadeWorkspace:
    _FullCodes rows, queries
    const QueryState* states  # the state of the first of `queries`
    float* upper_bounds  # for each query, a max-heap of its `effective_k` smallest upper bounds
    int32_t* unpacked_codes  # temporary
    # For one query, the rows of one pass that the micro-kernel did not prune:
    int32_t positions[_MAX_PASS_TILES * TILE_ROWS + MAX_LANES]
    int32_t products[_MAX_PASS_TILES * TILE_ROWS + MAX_LANES]

ctypedef fused _full_code:
    int8_t
    int16_t


cdef _FullCodes _describe_full_codes(Py_ssize_t dims, Py_ssize_t code_bytes, Py_ssize_t max_code) noexcept:
    """The caller allocates `data`."""
    cdef Py_ssize_t code_count = ceil_div(dims, _FULL_CODE_MULTIPLE) * _FULL_CODE_MULTIPLE
    return _FullCodes(NULL, sizeof(_FullCodeHeader) + code_count * code_bytes, dims, code_count, max_code)


cdef inline _FullCodeHeader* _get_full_codes(const _FullCodes* vectors, Py_ssize_t index) noexcept nogil:
    return <_FullCodeHeader*>(vectors.data + index * vectors.stride)


cdef inline void _quantize_full_vector(
    const _FullCodes* vectors, const float* offsets, int32_t* unpacked_codes, _FullCodeHeader* header, _full_code* codes
) noexcept nogil:
    """`unpacked_codes` is temporary memory for `code_count` values, whose padding is zero."""
    cdef Py_ssize_t j, dims = vectors.dims, code_count = vectors.code_count
    cdef f32v value, rounding_error, max_magnitude = f_broadcast(0), squared_error = f_broadcast(0)
    cdef i32v code
    for j from 0 <= j < dims by LANES:
        max_magnitude = f_max(max_magnitude, f_abs(f_load(offsets + j)))
    cdef float step = max(f_reduce_max(max_magnitude) / vectors.max_code, _MIN_DOT_STEP)
    cdef f32v inverse_step = f_broadcast(1 / step)
    for j from 0 <= j < dims by LANES:
        value = f_mul(f_load(offsets + j), inverse_step)
        code = f_round(value)
        rounding_error = f_sub(value, i_to_float(code))
        squared_error = f_fma(rounding_error, rounding_error, squared_error)
        i_store(unpacked_codes + j, code)
    cdef uint64_t squared_code_norm = 0
    for j in range(code_count):
        codes[j] = <_full_code>unpacked_codes[j]
        squared_code_norm += <uint32_t>unpacked_codes[j] * <uint32_t>unpacked_codes[j]
    # The first margin is for the float32 sum. The second is for `value`, and for cancellation in a float64 distance.
    cdef double error = sqrt(f_reduce_add(squared_error)) * (1 + (dims + 64) * 2.0 ** -23)
    error += sqrt(<double>squared_code_norm) * 2.0 ** -21
    header.squared_norm = <double>step * step * squared_code_norm
    header.step = step
    header.error = error * step


cdef bint _quantize_full_rows(
    const _FullCodes* rows, EmbeddedRowReader* reader, const int32_t* row_ids, Py_ssize_t start_position,
    Py_ssize_t count, Scratch scratch,
) except -1 nogil:
    """Quantize the rows of `count` storage positions. Return whether all were embedded without loss."""
    cdef float* offsets = <float*>scratch.allocate_zeros(rows.code_count * sizeof(float))
    cdef int32_t* unpacked_codes = <int32_t*>scratch.allocate_zeros(rows.code_count * sizeof(int32_t))
    cdef Py_ssize_t position, stop_position = start_position + count
    cdef _FullCodeHeader* header
    for position in range(start_position, stop_position):
        read_float32_rows(reader, row_ids, stop_position, position, 1, rows.dims, offsets)
        header = _get_full_codes(rows, position)
        _quantize_full_vector(rows, offsets, unpacked_codes, header, <int8_t*>(header + 1))
    return reader.is_lossless


cdef _CascadeWorkspace* _create_cascade_workspace(
    _FullCodes rows, Py_ssize_t group_size, Py_ssize_t effective_k, Scratch scratch
) except NULL:
    cdef _CascadeWorkspace* cascade = <_CascadeWorkspace*>scratch.allocate(sizeof(_CascadeWorkspace))
    cdef Py_ssize_t max_code = INT32_MAX // (_MAX_FULL_ROW_CODE * rows.dims)  # so that a dot product fits in 32 bits
    cascade.rows = rows
    cascade.queries = _describe_full_codes(rows.dims, sizeof(int16_t), min(max_code, <Py_ssize_t>_MAX_FULL_QUERY_CODE))
    cascade.queries.data = <char*>scratch.allocate(group_size * cascade.queries.stride)
    cascade.upper_bounds = <float*>scratch.allocate(group_size * effective_k * sizeof(float))
    cascade.unpacked_codes = <int32_t*>scratch.allocate_zeros(rows.code_count * sizeof(int32_t))
    return cascade


cdef void _load_cascade_queries(_CascadeWorkspace* cascade, QueryState* states, Py_ssize_t count) noexcept nogil:
    cdef _FullCodeHeader* header
    cdef Py_ssize_t i
    cascade.states = states
    for i in range(count):
        header = _get_full_codes(&cascade.queries, i)
        _quantize_full_vector(
            &cascade.queries, states[i].unprojected_offsets, cascade.unpacked_codes, header, <int16_t*>(header + 1)
        )
        states[i].residual_norm = 0  # the bounds of its candidates omit no coordinate
    for i in range(count * states.context.effective_k):
        cascade.upper_bounds[i] = FLOAT_MAX


cdef inline void _multiply_full_codes(
    const _FullCodes* rows, const _FullCodeHeader* query, const int32_t* positions, int32_t* products
) noexcept nogil:
    """Write the query's dot products with _FULL_CODE_BATCH_SIZE rows, and prefetch as many that follow."""
    cdef const int16_t* query_codes = <const int16_t*>(query + 1)
    cdef const int8_t* row_codes[2 * _FULL_CODE_BATCH_SIZE]
    cdef i32v totals[_FULL_CODE_BATCH_SIZE]
    cdef i32v query_vector
    cdef Py_ssize_t i, start, j
    for i in range(2 * _FULL_CODE_BATCH_SIZE):
        row_codes[i] = <const int8_t*>(_get_full_codes(rows, positions[i]) + 1)
    for i in range(_FULL_CODE_BATCH_SIZE):
        totals[i] = i_broadcast(0)
    for start from 0 <= start < rows.code_count by _FULL_CODE_MULTIPLE:
        for i in range(_FULL_CODE_BATCH_SIZE):
            prefetch(row_codes[_FULL_CODE_BATCH_SIZE + i] + start)
        for j from 0 <= j < _FULL_CODE_MULTIPLE by 2 * LANES:
            query_vector = i_load(query_codes + start + j)
            for i in range(_FULL_CODE_BATCH_SIZE):
                totals[i] = i_dot_int16(totals[i], i_load_int8(row_codes[i] + start + j), query_vector)
    for i in range(_FULL_CODE_BATCH_SIZE):
        products[i] = <int32_t>i_reduce_add(totals[i])


cdef inline void _replace_heap_maximum(float* heap, Py_ssize_t size, float value) noexcept nogil:
    cdef Py_ssize_t parent = 0, child = 1
    while child < size:
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= value:
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * parent + 1
    heap[parent] = value


cdef int _append_cascade_candidate(
    _CascadeWorkspace* cascade, QueryState* state, Py_ssize_t position, double squared_distance, double error
) except -1 nogil:
    """`squared_distance` is between the quantized vectors, and `error` is the sum of their errors."""
    if state.context.has_conditions and not is_position_allowed(state, position):
        return 0
    cdef Py_ssize_t k = state.context.effective_k
    cdef float* upper_bounds = cascade.upper_bounds + (state - cascade.states) * k
    cdef double distance = sqrt(max(squared_distance, 0.0))
    cdef double min_distance = max(distance - error, 0.0), max_distance = distance + error
    cdef float upper_bound = max_distance * max_distance
    if k and state.preserves_order and upper_bound < upper_bounds[0]:
        _replace_heap_maximum(upper_bounds, k, upper_bound)
        update_threshold_from_upper_bound(state, upper_bounds[0])
    append_candidates(state, f_broadcast(min_distance * min_distance), position, 1)
    if state.candidate_count >= state.context.candidate_capacity:
        _compact_candidates(state)
    return 0


cdef int _filter_survivors(_CascadeWorkspace* cascade, QueryState* state, Py_ssize_t count) except -1 nogil:
    """Append those of the first `count` > 0 of `cascade.positions` that the full codes cannot prune."""
    cdef _FullCodes rows = cascade.rows
    cdef const _FullCodeHeader* query = _get_full_codes(&cascade.queries, state - cascade.states)
    cdef const _FullCodeHeader* row
    cdef int32_t* positions = cascade.positions
    cdef int32_t* products = cascade.products
    cdef Py_ssize_t i
    for i in range(2 * _FULL_CODE_BATCH_SIZE):
        positions[count + i] = positions[count - 1]
    for i from 0 <= i < count by _FULL_CODE_BATCH_SIZE:
        _multiply_full_codes(&rows, query, positions + i, products + i)

    cdef double squared_distance, error, max_distance = sqrt(state.threshold), doubled_step = 2.0 * query.step
    for i in range(count):
        row = _get_full_codes(&rows, positions[i])
        squared_distance = query.squared_norm + row.squared_norm - doubled_step * row.step * products[i]
        error = <double>query.error + row.error
        if squared_distance <= (max_distance + error) * (max_distance + error):
            _append_cascade_candidate(cascade, state, positions[i], squared_distance, error)
            max_distance = sqrt(state.threshold)
    state.context.node_bound_count += count
    return record_work(state.context, count * (4 + rows.code_count // 64))  # approximate nanoseconds


cdef inline int _filter_bound_range(
    _CascadeWorkspace* cascade, const _InvertedList* inverted_list, QueryState* state, const _SurvivingTiles* survivors,
    float min_bound, float max_bound, const int32_t* gathered_positions,
) except -1 nogil:
    """Filter the rows of `survivors` whose result is in (min_bound, max_bound]."""
    cdef Py_ssize_t position_of_tile_zero = inverted_list.start_position - inverted_list.first_tile * TILE_ROWS
    cdef Py_ssize_t i, offset, position, count = 0
    cdef int32_t* positions = cascade.positions
    cdef f32v bounds
    cdef uint32_t mask
    for i in range(survivors.count):
        position = position_of_tile_zero + <Py_ssize_t>survivors.tiles[i] * TILE_ROWS
        for offset from 0 <= offset < TILE_ROWS by LANES:
            bounds = f_load(survivors.results + i * TILE_ROWS + offset)
            mask = f_le(bounds, f_broadcast(max_bound))
            if min_bound != -INFINITY:
                mask &= ~f_le(bounds, f_broadcast(min_bound))
            i_compress_store(positions + count, i_add(i_load(LANE_INDICES), i_broadcast(position + offset)), mask)
            count += count_bits(mask)
    if gathered_positions != NULL:
        for i in range(count):
            positions[i] = gathered_positions[positions[i]]
    return _filter_survivors(cascade, state, count) if count else 0


cdef int _filter_by_full_codes(
    const _QuantizedRows* projected_rows, const _InvertedList* inverted_list, _CascadeWorkspace* cascade,
    _QuantizedQuery* query, _SurvivingTiles* survivors, const int32_t* gathered_positions,
) except -1 nogil:
    """In a cascade, this replaces _process_surviving_tiles for each query that has survivors."""
    cdef QueryState* state = query.state
    cdef Py_ssize_t result_count = survivors.count * TILE_ROWS
    cdef Py_ssize_t initial_count = _INITIAL_SURVIVORS_PER_NEIGHBOR * state.context.effective_k
    cdef float cutoff = -INFINITY
    # Without a threshold every row survives. Those with the smallest bounds give one that prunes most of the others.
    if state.threshold == FLOAT_MAX and 0 < 2 * initial_count < result_count - TILE_ROWS:
        cutoff = select_cutoff(survivors.results, result_count, initial_count, 2 * initial_count)
        _filter_bound_range(cascade, inverted_list, state, survivors, -INFINITY, cutoff, gathered_positions)
        _update_kernel_threshold(projected_rows, inverted_list, query)
    _filter_bound_range(cascade, inverted_list, state, survivors, cutoff, query.kernel_threshold, gathered_positions)
    _update_kernel_threshold(projected_rows, inverted_list, query)
    return 0
