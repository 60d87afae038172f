# The search for the nearest of a few rows, for many queries under a linear embedding. A query that
# nearest_row_filter.pyx leaves with one candidate needs no QueryState, whose upkeep would cost more than the filter.

cdef enum:
    _MAX_NEAREST_VALUES = 1 << 16  # rows times dimensions; with more, 8-bit codes are faster
    _MAX_NEAREST_DIMS = 4096
    _MIN_NEAREST_QUERY_COUNT = 64
    _ROWS_PER_NEAREST_QUERY = 2  # a chunk with fewer queries does not amortize its table
    _NEAREST_REFINEMENTS_PER_QUERY = 4  # with more on average, the index takes the rest of the chunk

cdef float _MAX_NEAREST_SQUARED_NORM = 1e20  # of a query

cdef struct _NearestRowScan:
    _NearestRowTable table
    _NearestRowPacket* packet
    _BlockMinimaFunction compute_block_minima
    const Embedding* embedding
    double max_magnitude
    float distance_error, tolerance  # the terms of update_threshold_from_upper_bound
    QueryState* states  # one for each lane; only a query with several candidates uses more than `query`
    float* offsets  # the embedded queries


cdef bint _is_nearest_row_scan_faster(Py_ssize_t row_count, Py_ssize_t dims, Py_ssize_t query_count) noexcept:
    if row_count > _MAX_NEAREST_ROWS or dims > _MAX_NEAREST_DIMS or row_count * dims > _MAX_NEAREST_VALUES:
        return False
    return query_count >= _MIN_NEAREST_QUERY_COUNT + row_count // _ROWS_PER_NEAREST_QUERY


cdef _NearestRowScan _create_nearest_row_scan(
    SearchContext* context, KernelRequest request, EmbeddedRowReader* reader, Py_ssize_t row_count,
    const ErrorModel* error_model, double max_magnitude, Scratch scratch,
) except *:
    cdef _NearestRowScan scan
    cdef Py_ssize_t dims = reader.embedding.dims
    scan.table = _create_nearest_row_table(reader, row_count, scratch)
    scan.packet = _create_nearest_row_packet(&scan.table, scratch)
    scan.compute_block_minima = _compute_int16_minima if scan.table.has_int16_codes else _compute_float32_minima
    scan.embedding = &reader.embedding
    scan.max_magnitude = max_magnitude
    # The error of a linear embedding is a tiny fraction of |q|**2, for which the filter's own margins have room.
    scan.distance_error = 2 * error_model.distance_rounding_error + UNDERFLOW_MARGIN
    scan.tolerance = context.relative_tolerance_factor ** 3 * (1 + 2.0 ** -20)
    scan.states = create_query_states(context, request, TILE_ROWS, scratch)
    _allocate_query_vectors(scan.states, TILE_ROWS, 1, round_up_to_lanes(dims), False, scratch)
    scan.offsets = _allocate_offsets(dims, TILE_ROWS, scratch)
    return scan


cdef inline bint _load_nearest_row_packet(
    const _NearestRowScan* scan, const _ChunkArguments* chunk, Py_ssize_t start
) noexcept nogil:
    """Read and embed the queries from `start` on. Return False if one is invalid, has NaN or is too far away."""
    cdef _NearestRowPacket* packet = scan.packet
    cdef const double* centers = scan.embedding.center
    cdef const double* weights = scan.embedding.weight
    cdef f32v square_sums[TILE_ROWS]
    cdef f32v offset, square_sum
    cdef f64v low, high, max_magnitudes = d_broadcast(0)
    cdef Matrix queries = chunk.queries
    cdef Py_ssize_t lane, j, dims = scan.table.dims, stride = _get_offset_stride(dims)
    cdef Py_ssize_t item_bytes = queries.row_bytes // dims
    cdef const char* next_row  # of the next packet
    cdef const double* values
    cdef float* offsets
    for lane in range(TILE_ROWS):  # a partial packet repeats the last query
        scan.states[lane].query_index = get_selected_index(chunk.query_order, min(start + lane, chunk.stop - 1))
        values = scan.states[lane].query.values
        read_row(&queries, scan.states[lane].query_index, <double*>values)
        next_row = get_row_pointer(&queries, min(scan.states[lane].query_index + TILE_ROWS, queries.row_count - 1))
        offsets = scan.offsets + lane * stride
        square_sum = f_broadcast(0)
        for j from 0 <= j < dims by LANES:
            prefetch_l2(next_row + j * item_bytes)
            low = d_load(values + j)
            high = d_load(values + j + D_LANES)
            max_magnitudes = d_max(max_magnitudes, d_max(d_abs(low), d_abs(high)))
            low = d_mul(d_sub(low, d_load(centers + j)), d_load(weights + j))
            high = d_mul(d_sub(high, d_load(centers + j + D_LANES)), d_load(weights + j + D_LANES))
            offset = f_from_doubles(low, high)
            f_store(offsets + j, offset)
            square_sum = f_add(square_sum, f_mul(offset, offset))
        square_sums[lane] = square_sum
    cdef uint32_t in_range_mask = make_prefix_mask(LANES)
    for lane from 0 <= lane < TILE_ROWS by LANES:
        square_sum = f_reduce_add_each(square_sums + lane)
        f_store(packet.squared_norms + lane, square_sum)
        in_range_mask &= f_le(square_sum, f_broadcast(_MAX_NEAREST_SQUARED_NORM))  # false for NaN
    if in_range_mask != make_prefix_mask(LANES) or d_reduce_max(max_magnitudes) > scan.max_magnitude:
        return False
    if scan.table.has_int16_codes:
        _choose_packet_step(&scan.table, packet)
    packet.query_words = _encode_vectors(&scan.table, scan.offsets, TILE_ROWS, packet.step, packet.words)
    return True


cdef int _refine_passing_blocks(const _NearestRowScan* scan, KernelRequest request, Py_ssize_t lane) except -1 nogil:
    """Fill the collector of a query that may have several candidates."""
    cdef QueryState* state = scan.states + lane
    cdef const float* block_minima = scan.packet.block_minima + lane
    cdef float cutoff = scan.packet.cutoffs[lane]
    cdef Py_ssize_t block
    cdef uint32_t row_mask
    request.start_collector(&state.collector, state.query_index)
    state.candidate_count = 0
    for block in range(scan.table.block_count):
        if block_minima[block * TILE_ROWS] > cutoff:
            continue
        row_mask = _filter_block_rows(&scan.table, scan.packet, lane, block)
        append_candidates(state, f_broadcast(0), block * LANES, row_mask)
        if state.candidate_count >= state.context.candidate_capacity:
            refine_candidates(state, state.positions, state.candidate_count)
            state.candidate_count = 0
    refine_candidates(state, state.positions, state.candidate_count)
    sort_and_truncate(&state.collector)
    return 0


cdef inline int _write_nearest_rows(
    const _NearestRowScan* scan, KernelRequest request, ResultBuffer* results, Py_ssize_t count
) except -1 nogil:
    """Refine the candidates of the packet's first `count` queries, and write their results."""
    cdef QueryState* states = scan.states
    cdef const RowStorage* storage = states.context.storage
    cdef _NearestRowTable table = scan.table  # a copy that the compiler can keep in registers
    # One (query, row) pair for each query with a single candidate:
    cdef const QueryVector* queries[TILE_ROWS + MAX_LANES]
    cdef int32_t positions[TILE_ROWS + MAX_LANES]
    cdef double distances[TILE_ROWS + MAX_LANES]
    cdef Py_ssize_t lane, block, pair_count = 0
    cdef uint32_t row_mask, collected_mask = 0
    for lane in range(count):
        block = <Py_ssize_t>scan.packet.block_tags[lane] - _MAX_NEAREST_ROWS
        row_mask = 0
        if block < table.block_count and storage.duplicate_offsets == NULL:
            row_mask = _filter_block_rows(&table, scan.packet, lane, block)
        if count_bits(row_mask) == 1:
            queries[pair_count] = &states[lane].query
            positions[pair_count] = block * LANES + find_lowest_bit(row_mask)
            pair_count += 1
        else:
            _refine_passing_blocks(scan, request, lane)
            collected_mask |= <uint32_t>1 << lane
    if pair_count:
        compute_pair_distances(storage, queries, False, positions, pair_count, distances)
    states.context.refined_count += pair_count

    cdef Collector single
    cdef int64_t row_id
    cdef Py_ssize_t pair = 0
    single.k = single.count = 1
    for lane in range(count):
        if (collected_mask >> lane) & 1:
            write_result(results, states[lane].query_index, &states[lane].collector)
        else:
            row_id = storage.row_ids[positions[pair]]
            single.neighbors = NeighborArrays(&distances[pair], &row_id)
            write_result(results, states[lane].query_index, &single)
            pair += 1
    return 0


cdef Py_ssize_t _run_nearest_row_scan(
    _NearestRowScan scan, KernelRequest request, _ChunkArguments chunk, Py_ssize_t start
) except -1 nogil:
    """Search for the chunk's queries from `start` on, while the filter suits them. Return the index of the next."""
    cdef SearchContext* context = scan.states.context
    cdef Py_ssize_t count
    cdef int64_t budget = scan.table.row_count
    while start < chunk.stop and context.refined_count <= budget and _load_nearest_row_packet(&scan, &chunk, start):
        count = min(chunk.stop - start, <Py_ssize_t>TILE_ROWS)
        scan.compute_block_minima(&scan.table, scan.packet)
        _select_blocks(&scan.table, scan.packet, scan.distance_error, scan.tolerance)
        _write_nearest_rows(&scan, request, chunk.results, count)
        start += count
        budget += count * _NEAREST_REFINEMENTS_PER_QUERY
        context.scanned_count += count * scan.table.row_count
        record_work(context, count * (context.work_per_distance + scan.table.block_count * scan.table.word_count))
    return start
