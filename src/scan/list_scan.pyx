# Scanning one inverted list for a group of queries, blocked like a matrix product in BLIS. A pass covers as many tiles
# as fit in the L2 cache, and a register-blocked micro-kernel takes TILE_QUERIES queries at a time through it.

cdef enum:
    _PASS_BYTES = 1 << 18  # of codes
    # Until a query has a threshold every tile survives, so a pass is limited to this many rows.
    _INITIAL_PASS_ROWS = 512
    _INITIAL_PASS_ROWS_PER_NEIGHBOR = 64


cdef inline Py_ssize_t _get_pass_tile_count(const _QuantizedRows* rows, Py_ssize_t max_tile_count) noexcept nogil:
    return max(1, min(_PASS_BYTES // (rows.word_count * _TILE_WORD_BYTES), max_tile_count))


cdef inline int64_t _estimate_tile_work(const _QuantizedRows* rows) noexcept nogil:
    """Return the approximate nanoseconds for one query and one tile."""
    return 2 * (rows.word_count + 2)


cdef inline void _add_tile_differences(
    i32v* totals, const uint8_t* codes, Py_ssize_t word_count, const uint8_t* query_codes, Py_ssize_t code_stride,
    Py_ssize_t query_count,
) noexcept nogil:
    """SAD: the counterpart of _add_tile_products."""
    cdef i32v first_vectors[TILE_VECTORS]
    cdef i32v second_vectors[TILE_VECTORS]
    cdef const uint8_t* query_word
    cdef Py_ssize_t q, v, i, word = 0
    while True:  # word_count >= 1, so the test can come last
        for v in range(TILE_VECTORS):
            first_vectors[v] = i_load(codes + v * _WORD_GROUP_BYTES)
            second_vectors[v] = i_load(codes + v * _WORD_GROUP_BYTES + _CODE_VECTOR_BYTES)
        for q in range(query_count):
            query_word = query_codes + q * code_stride + word * _CODE_WORD_BYTES
            for v in range(TILE_VECTORS):
                i = q * TILE_VECTORS + v
                totals[i] = i_sad(totals[i], first_vectors[v], second_vectors[v], query_word)
        codes += _TILE_WORD_BYTES
        word += 1
        if word == word_count:
            break


cdef inline void _run_scan_microkernel(
    const _QuantizedRows* rows, _QuantizerKind quantizer, const _ScanWorkspace* workspace, Py_ssize_t start_query,
    Py_ssize_t query_count, Py_ssize_t start_tile, Py_ssize_t stop_tile, bint has_int16_codes=False,
) noexcept nogil:
    """Record each query's surviving tiles. `quantizer`, `query_count` and the flag must be compile-time constants."""
    cdef i32v totals[TILE_QUERIES * TILE_VECTORS]
    cdef f32v bound, min_bound
    cdef i32v total, min_total
    cdef const _QuantizedQuery* queries = workspace.queries + start_query
    cdef Py_ssize_t tile, q, v, word_count = rows.word_count, code_stride = workspace.code_stride
    cdef const uint8_t* query_codes = workspace.query_codes + start_query * code_stride
    cdef const uint8_t* codes = _get_tile_codes(rows, start_tile)
    cdef const float* corrections = _get_tile_corrections(rows, start_tile)
    cdef _SurvivingTiles* survivors = workspace.survivors
    cdef Py_ssize_t survivor_counts[TILE_QUERIES]
    cdef float* results
    for q in range(query_count):
        survivor_counts[q] = 0
    for tile in range(start_tile, stop_tile):
        for q in range(query_count):
            for v in range(TILE_VECTORS):
                totals[q * TILE_VECTORS + v] = i_broadcast(queries[q].initial_total if quantizer == _DOT else 0)
        if has_int16_codes:
            _add_int16_tile_products(totals, codes, word_count, query_codes, code_stride, query_count)
        elif quantizer == _DOT:
            _add_tile_products(totals, codes, word_count, query_codes, code_stride, query_count)
        else:
            _add_tile_differences(totals, codes, word_count, query_codes, code_stride, query_count)
        codes += word_count * _TILE_WORD_BYTES
        # Every result is stored, and kept by incrementing the count. A branch measured slower: it is unpredictable,
        # because about half of the tiles survive.
        for q in range(query_count):
            for v in range(TILE_VECTORS):
                total = totals[q * TILE_VECTORS + v]
                results = survivors[q].results + survivor_counts[q] * TILE_ROWS + v * LANES
                if quantizer == _DOT:
                    bound = _apply_row_corrections(_DOT, total, corrections + v * LANES, queries + q)
                    min_bound = f_min(min_bound, bound) if v else bound
                    f_store(results, bound)
                else:
                    i_store(results, total)
                    min_total = i_min(min_total, total) if v else total
            if quantizer != _DOT:
                min_bound = i_to_float(min_total)
            survivors[q].tiles[survivor_counts[q]] = tile
            survivor_counts[q] += f_le(min_bound, f_broadcast(queries[q].kernel_threshold)) != 0
        corrections += _TILE_CORRECTION_COUNT
    for q in range(query_count):
        survivors[q].count = survivor_counts[q]


ctypedef void (*_Microkernel)(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil


cdef void _run_dot_microkernel(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil:
    if query_count == 1:
        _run_scan_microkernel(rows, _DOT, workspace, start_query, 1, start_tile, stop_tile)
    else:
        _run_scan_microkernel(rows, _DOT, workspace, start_query, TILE_QUERIES, start_tile, stop_tile)


cdef void _run_int16_microkernel(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil:
    if query_count == 1:
        _run_scan_microkernel(rows, _DOT, workspace, start_query, 1, start_tile, stop_tile, True)
    else:
        _run_scan_microkernel(rows, _DOT, workspace, start_query, TILE_QUERIES, start_tile, stop_tile, True)


cdef void _run_sad_microkernel(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil:
    if query_count == 1:
        _run_scan_microkernel(rows, _SAD, workspace, start_query, 1, start_tile, stop_tile)
    else:
        _run_scan_microkernel(rows, _SAD, workspace, start_query, TILE_QUERIES, start_tile, stop_tile)


cdef inline void _dispatch_scan_microkernel(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil:
    """`query_count` is 1 or TILE_QUERIES."""
    # A call through a pointer is not inlined, so the micro-kernel shares no register with its caller.
    cdef _Microkernel run_microkernel = _run_sad_microkernel
    if rows.quantizer == _DOT:
        run_microkernel = _run_int16_microkernel if rows.has_int16_codes else _run_dot_microkernel
    run_microkernel(rows, workspace, start_query, query_count, start_tile, stop_tile)


cdef int _scan_tiles(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _ScanWorkspace* workspace, Py_ssize_t query_count,
    const int32_t* gathered_positions,
) except -1 nogil:
    cdef _QuantizedQuery* queries = workspace.queries
    cdef SearchContext* context = queries[0].state.context
    cdef _SurvivingTiles* survivors
    cdef Py_ssize_t q, i, batch_size, stop_tile, tile_count, initial_row_count, start_tile = inverted_list.first_tile
    cdef Py_ssize_t list_stop_tile = start_tile + ceil_div(inverted_list.row_count, TILE_ROWS)
    cdef Py_ssize_t pass_tile_count = _get_pass_tile_count(rows, _MAX_PASS_TILES)
    for q in range(query_count):
        if rows.quantizer == _DOT:
            _add_dot_error_terms(rows, inverted_list, queries + q)
        _update_kernel_threshold(rows, inverted_list, queries + q)
    for q in range(query_count, query_count + TILE_QUERIES):  # padding queries, for which no tile survives
        queries[q].kernel_threshold = -INFINITY
    context.scanned_count += query_count * inverted_list.row_count
    while start_tile < list_stop_tile:
        tile_count = pass_tile_count
        if queries[0].state.threshold == FLOAT_MAX:
            initial_row_count = _INITIAL_PASS_ROWS + _INITIAL_PASS_ROWS_PER_NEIGHBOR * context.effective_k
            tile_count = min(pass_tile_count, initial_row_count // TILE_ROWS)
        tile_count = ceil_div(tile_count, rows.tiles_per_block) * rows.tiles_per_block
        stop_tile = min(start_tile + tile_count, list_stop_tile)
        q = 0
        while q < query_count:
            batch_size = min(query_count - q, TILE_QUERIES)
            if rows.quantizer == _BITS:
                _run_binary_microkernel(rows, workspace, q, batch_size, start_tile, stop_tile)
            elif 4 * batch_size > TILE_QUERIES:  # a batch that is over a quarter full is padded
                _dispatch_scan_microkernel(rows, workspace, q, TILE_QUERIES, start_tile, stop_tile)
            else:
                _dispatch_scan_microkernel(rows, workspace, q, 1, start_tile, stop_tile)
                batch_size = 1
            if workspace.cascade != NULL:
                for i in range(batch_size):
                    survivors = workspace.survivors + i
                    if survivors.count:
                        _filter_by_full_codes(
                            rows, inverted_list, workspace.cascade, queries + q + i, survivors, gathered_positions
                        )
            else:
                _process_surviving_tiles(
                    rows, inverted_list, queries + q, workspace.survivors, batch_size, gathered_positions
                )
            q += batch_size
        record_work(context, query_count * (stop_tile - start_tile) * _estimate_tile_work(rows))
        start_tile = stop_tile
    return 0


cdef int _scan_allowed_rows(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _ScanWorkspace* workspace, Py_ssize_t query_count
) except -1 nogil:
    """Scan a temporary list of the rows that the mask allows. The maxima of the whole list still bound theirs."""
    cdef const QueryState* state = workspace.queries.state
    cdef const uint8_t* mask = state.collector.row_filter.conditions.mask
    cdef const int32_t* row_ids = state.context.storage.row_ids
    cdef Py_ssize_t position, count = 0, start = inverted_list.start_position
    cdef Py_ssize_t capacity = ceil_div(inverted_list.row_count, TILE_ROWS) * TILE_ROWS
    cdef Py_ssize_t row_bytes = rows.word_count * _CODE_WORD_BYTES + 3 * sizeof(float) + sizeof(int32_t)
    cdef char* memory = <char*>malloc(capacity * row_bytes + CACHE_LINE_BYTES)
    if memory == NULL:
        with gil:
            raise MemoryError
    cdef _QuantizedRows gathered_rows = rows[0]
    cdef _InvertedList gathered_list = inverted_list[0]
    cdef int32_t* positions = <int32_t*>align_to_cache_line(memory)
    gathered_rows.row_norms = <float*>(positions + capacity)
    gathered_rows.row_corrections = gathered_rows.row_norms + capacity
    gathered_rows.codes = <uint8_t*>(gathered_rows.row_corrections + 2 * capacity)
    for position in range(start, start + inverted_list.row_count):
        positions[count] = position
        count += mask[row_ids[position]] != 0
    gathered_list.start_position = gathered_list.first_tile = 0
    gathered_list.row_count = count
    try:
        if count:
            _init_list_padding(&gathered_rows, &gathered_list)
            _gather_quantized_rows(rows, start - inverted_list.first_tile * TILE_ROWS, positions, count, &gathered_rows)
            _scan_tiles(&gathered_rows, &gathered_list, workspace, query_count, positions)
    finally:
        free(memory)
    return 0


cdef int _scan_list(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _ScanWorkspace* workspace, Py_ssize_t query_count
) except -1 nogil:
    """Filter the list's rows for the first `query_count` of `workspace.queries`, which are quantized for this list."""
    if _should_gather_allowed_rows(rows, inverted_list, workspace.queries.state, query_count):
        return _scan_allowed_rows(rows, inverted_list, workspace, query_count)
    return _scan_tiles(rows, inverted_list, workspace, query_count, NULL)


cdef int _probe_list(
    const _QuantizedRows* rows, Py_ssize_t list_index, bint has_ball_bounds, bint is_assigned_phase,
    _ScanWorkspace* workspace, QueryState* states, Py_ssize_t state_count,
) except -1 nogil:
    """Quantize queries relative to the list's own center, and scan it for them.

    With `is_assigned_phase` these are the queries assigned to the list; otherwise all others that cannot prune it.
    """
    cdef const _InvertedList* inverted_list = rows.lists + list_index
    cdef const double* center = _get_list_center(rows, list_index)
    cdef bint has_list_bounds = has_ball_bounds or rows.boxes != NULL
    cdef Py_ssize_t i, assigned_list, query_count = 0, cached_list = list_index
    cdef float center_distance = 0  # between the centers of this list and of `cached_list`
    cdef float radius_sum, bound
    cdef QueryState* state
    cdef _QuantizedQuery* query
    cdef uint8_t* query_codes
    cdef _VectorStats stats
    for i in range(state_count):
        state = states + i
        assigned_list = state.assigned_partition
        if (assigned_list == list_index) != is_assigned_phase:
            continue
        if has_list_bounds and not is_assigned_phase and assigned_list >= 0:
            # Queries are sorted by assigned list. If at least three share one, the triangle inequality can prune this
            # list for all of them from one distance between centers.
            if assigned_list != cached_list and i + 2 < state_count:
                if states[i + 2].assigned_partition == assigned_list:
                    cached_list = assigned_list
                    stats = _subtract_center(rows, _get_list_center(rows, cached_list), center, workspace.offsets)
                    center_distance = _convert_to_norm(rows, stats.reduced_norm)
            if assigned_list == cached_list:
                radius_sum = _get_scan_state(state).assigned_center_distance + inverted_list.list_radius
                bound = _convert_separation_to_bound(rows, center_distance - radius_sum, center_distance + radius_sum)
                if bound > state.threshold:
                    continue
        stats = _subtract_center(rows, state.coordinates, center, workspace.offsets)
        if is_assigned_phase:
            _get_scan_state(state).assigned_center_distance = _compute_norm_upper_bound(rows, stats.reduced_norm)
        elif has_list_bounds:
            state.context.node_bound_count += 1
            if _compute_list_bound(rows, list_index, workspace.offsets, stats, has_ball_bounds) > state.threshold:
                continue
        query = workspace.queries + query_count
        query.state = state
        query_codes = workspace.query_codes + query_count * workspace.code_stride
        _quantize_query(rows, inverted_list, workspace.offsets, stats, query, query_codes)
        query_count += 1
    cdef int64_t work_per_query = 8 + rows.dims // 4  # approximate nanoseconds
    if not is_assigned_phase:
        record_work(states.context, state_count * work_per_query)
    if query_count:
        _scan_list(rows, inverted_list, workspace, query_count)
    return 0
