# Scanning norm buckets (norm_buckets.pyx) with packets of TILE_ROWS queries, one query in each lane.
#
# Short rows need few multiplications, so list_scan.pyx spends most of its time on each row's bound. Here a row costs
# only its multiplications and one maximum, and rows are bounded one by one only in the few tiles that a query cannot
# prune. Each stage is one loop for all lanes, because a loop for each query would end in a mispredicted branch.
#
#   lane, vector   One element of a SIMD register, and the LANES elements together.
#   tile, word     TILE_ROWS stored rows, and the codes of 8 coordinates. A norm bucket is a tile of similar norms.
#   step           The quantization step: the length that one unit of an 8-bit code stands for.
#   total          The integer dot product of a row's codes and a query's.
#   offset         The terms of a bound on the squared distance that depend only on the row, or only on the query.
#   threshold      The largest lower bound that a row of the result can have (search/threshold.pyx).
#   refine         To compute the exact distance of a candidate, which is a row within the threshold.
#   group, pass    The queries that are scanned together, and a range of tiles that stays in the cache for all of them.
#   pair           A tile and a query, encoded as tile * LANES + lane.
#   merged list    All inverted lists as one: this scan probes every list.
#   effective_k    k, plus 1 if each query is a training row that excludes itself.

cdef enum:
    _MAX_NORM_BUCKET_DIMS = 128
    _MAX_NORM_BUCKET_K = 128
    _MIN_ROWS_PER_NEIGHBOR = 60  # plus one for each dimension
    _MIN_ROWS_PER_NEIGHBOR_AVX2 = 30  # its tiles have half as many rows as those of AVX-512
    _INSERTED_UPPER_BOUNDS_PER_NEIGHBOR = 8  # a pass's upper bounds are first reduced to about this many


cpdef bint should_use_norm_buckets(Py_ssize_t row_count, Py_ssize_t dims, Py_ssize_t effective_k) noexcept:
    """Return whether a packet scan is expected to be faster than a list scan.

    Each neighbor costs one tile that is bounded row by row, and keeping the upper bounds sorted is quadratic in k.
    """
    cdef Py_ssize_t rows_per_neighbor = dims + (_MIN_ROWS_PER_NEIGHBOR_AVX2 if LANES == 8 else _MIN_ROWS_PER_NEIGHBOR)
    cdef Py_ssize_t max_k = min(row_count // rows_per_neighbor, <Py_ssize_t>_MAX_NORM_BUCKET_K)
    return dims <= _MAX_NORM_BUCKET_DIMS and 0 < effective_k <= max_k


cdef inline bint _should_use_scan_packet(Py_ssize_t query_count) noexcept nogil:
    """Idle lanes cost as much as busy ones, so a packet must be more than half full."""
    return 2 * query_count > TILE_ROWS


cdef _ScanPacketWorkspace* _create_scan_packet_workspace(
    const _QuantizedRows* rows, _InvertedList merged_list, Py_ssize_t group_size, Py_ssize_t effective_k,
    Scratch scratch,
) except NULL:
    cdef _ScanPacketWorkspace* packets = <_ScanPacketWorkspace*>scratch.allocate(sizeof(_ScanPacketWorkspace))
    cdef Py_ssize_t i, vector_count = ceil_div(group_size, LANES), packet_count = ceil_div(group_size, TILE_ROWS)
    cdef float* upper_bounds = <float*>scratch.allocate(vector_count * LANES * effective_k * sizeof(float))
    packets.rows = rows
    packets.merged_list = merged_list
    packets.packet_codes = <uint8_t*>scratch.allocate_zeros(packet_count * TILE_ROWS * _get_query_code_bytes(rows))
    packets.query_lanes = <_QuantizedQueryLanes*>scratch.allocate_zeros(vector_count * sizeof(_QuantizedQueryLanes))
    for i in range(vector_count):
        packets.query_lanes[i].upper_bounds = upper_bounds + i * LANES * effective_k
    return packets


cdef inline uint8_t* _get_packet_codes(const _ScanPacketWorkspace* packets, Py_ssize_t query_index) noexcept nogil:
    return packets.packet_codes + query_index // TILE_ROWS * TILE_ROWS * _get_query_code_bytes(packets.rows)


cdef inline void _load_query_lanes(const _ScanWorkspace* workspace, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Transpose `count` <= LANES quantized queries into lanes. `start` is a multiple of LANES."""
    cdef _QuantizedQueryLanes* lanes = workspace.packets.query_lanes + start // LANES
    # These two are copied so that their fields stay in registers.
    cdef _QuantizedRows rows = workspace.packets.rows[0]
    cdef _InvertedList merged_list = workspace.packets.merged_list
    cdef Py_ssize_t i, code_stride = workspace.code_stride
    cdef const uint8_t* codes = workspace.query_codes + start * code_stride
    cdef uint8_t* packet_codes = _get_packet_codes(workspace.packets, start)
    cdef _QuantizedQuery* queries = workspace.queries + start
    lanes.states = queries[0].state
    lanes.query_count = count
    lanes.codes = codes
    lanes.code_stride = code_stride
    for i in range(count):
        _interleave_codes(&rows, codes + i * code_stride, packet_codes, start % TILE_ROWS + i)
        _interleave_initial_sums(&rows, codes + i * code_stride, packet_codes, start % TILE_ROWS + i)
        _add_dot_error_terms(&rows, &merged_list, queries + i)
        lanes.initial_total[i] = queries[i].initial_total
        lanes.scale[i] = queries[i].scale
        lanes.offset[i] = queries[i].offset
        lanes.scaled_error[i] = queries[i].scale * queries[i].quantization_error
        lanes.bound_width[i] = queries[i].bound_width
        # `norm` is in steps, and `scale` is -2 steps.
        lanes.norm_upper_bound[i] = queries[i].norm * queries[i].scale * (<float>-0.5 * rows.round_up_factor)
    f_store(lanes.threshold, f_broadcast(FLOAT_MAX))
    for i in range(lanes.states.context.effective_k):
        f_store(lanes.upper_bounds + i * LANES, f_broadcast(FLOAT_MAX))


cdef inline f32v _compute_bucket_bound(
    const _QuantizedQueryLanes* lanes, const uint32_t* max_totals, const _NormBucket* bucket, float list_max_norm,
    bint is_lower_bound,
) noexcept nogil:
    """Return the bucket's lower bound or, without `is_lower_bound`, the input of _compute_dot_upper_bound."""
    cdef i32v total = i_add(i_load(max_totals), i_load(lanes.initial_total))
    cdef f32v step = f_broadcast(bucket.quantization_step)
    cdef f32v row_offset = f_broadcast(bucket.min_row_offset if is_lower_bound else bucket.max_row_offset)
    cdef f32v norm_correction = _compute_norm_correction(
        step, f_broadcast(bucket.max_norm), list_max_norm, f_load(lanes.scaled_error)
    )
    cdef f32v bound = f_add(_compute_dot_bound(total, step, row_offset, f_load(lanes.scale)), f_load(lanes.offset))
    return f_add(bound, norm_correction) if is_lower_bound else f_sub(bound, norm_correction)


cdef inline Py_ssize_t _filter_buckets(
    _ScanPacketWorkspace* packets, _QuantizedQueryLanes lanes, const uint32_t* max_totals, Py_ssize_t start_tile,
    Py_ssize_t tile_count,
) noexcept nogil:
    """Record the tiles that are within some lane's threshold, with both their bounds, and return their count."""
    cdef const _NormBucket* buckets = packets.rows.norm_buckets + start_tile
    cdef const _NormBucket* bucket
    cdef f32v bound, norm_difference, offsets
    cdef Py_ssize_t i, bucket_index, survivor_count = 0
    cdef float round_down_factor = packets.rows.round_down_factor, max_norm = packets.merged_list.max_norm
    cdef uint32_t active_lanes = make_prefix_mask(lanes.query_count)
    for i in range(tile_count):
        bound = _compute_bucket_bound(&lanes, max_totals + i * TILE_ROWS, buckets + i, max_norm, True)
        # |x - q| >= |x| - |q| prunes the buckets of outliers, whose norms vary too much for the first bound.
        norm_difference = f_sub(f_broadcast(buckets[i].norm_lower_bound), f_load(lanes.norm_upper_bound))
        norm_difference = f_max(norm_difference, f_broadcast(0))
        bound = f_max(bound, f_mul(norm_difference, norm_difference))
        f_store(packets.tile_lower_bounds + survivor_count * LANES, bound)
        packets.surviving_tiles[survivor_count] = start_tile + i
        survivor_count += (f_le(bound, f_load(lanes.threshold)) & active_lanes) != 0
    for i in range(survivor_count):
        bucket_index = packets.surviving_tiles[i] - start_tile
        bucket = buckets + bucket_index
        bound = _compute_bucket_bound(&lanes, max_totals + bucket_index * TILE_ROWS, bucket, max_norm, False)
        offsets = f_add(f_broadcast(bucket.max_row_offset), f_load(lanes.offset))
        bound = _compute_dot_upper_bound(
            bound, f_broadcast(bucket.quantization_step), offsets, f_load(lanes.bound_width), round_down_factor
        )
        f_store(packets.tile_upper_bounds + i * LANES, bound)
    return survivor_count


cdef inline void _compute_pair_row_bounds(
    const _ScanPacketWorkspace* packets, const _QuantizedQueryLanes* lanes, uint32_t pair, float* lower_bounds
) noexcept nogil:
    """Write the lower bound of each row of one tile for one query."""
    cdef Py_ssize_t v, tile = pair // LANES, lane = pair % LANES
    cdef const uint8_t* query_codes = lanes.codes + lane * lanes.code_stride
    cdef const uint8_t* codes = _get_tile_codes(packets.rows, tile)
    cdef const float* corrections = _get_tile_corrections(packets.rows, tile)
    cdef const float* row_norms = packets.rows.row_norms + tile * TILE_ROWS
    cdef i32v totals[TILE_VECTORS]
    cdef f32v row_steps, row_offsets, bound, norm_correction
    cdef f32v scale = f_broadcast(lanes.scale[lane]), query_offset = f_broadcast(lanes.offset[lane])
    cdef f32v scaled_error = f_broadcast(lanes.scaled_error[lane])
    for v in range(TILE_VECTORS):
        totals[v] = i_broadcast(lanes.initial_total[lane])
    _add_tile_products(totals, codes, packets.rows.word_count, query_codes, 0, 1)
    for v in range(TILE_VECTORS):
        row_steps = f_load(corrections + v * LANES)
        row_offsets = f_load(corrections + TILE_ROWS + v * LANES)
        bound = f_add(_compute_dot_bound(totals[v], row_steps, row_offsets, scale), query_offset)
        norm_correction = _compute_norm_correction(
            row_steps, f_load(row_norms + v * LANES), packets.merged_list.max_norm, scaled_error
        )
        f_store(lower_bounds + v * LANES, f_add(bound, norm_correction))


cdef int _append_pair_rows(
    _ScanPacketWorkspace* packets, const _QuantizedQueryLanes* lanes, const uint32_t* pairs, Py_ssize_t pair_count
) except -1 nogil:
    """For up to _PAIR_BATCH_SIZE (tile, query) pairs, append the rows that pass to the query's candidates."""
    cdef float* lower_bounds = packets.row_lower_bounds
    cdef uint32_t* surviving_rows = packets.surviving_rows
    cdef QueryState* states = lanes.states
    cdef QueryState* state
    cdef Py_ssize_t i, start, candidate_index, survivor_count = 0, capacity = states.context.candidate_capacity
    cdef uint32_t mask, pair, bound_index
    for i in range(pair_count):
        _compute_pair_row_bounds(packets, lanes, pairs[i], lower_bounds + i * TILE_ROWS)
    for i in range(pair_count):
        for start from i * TILE_ROWS <= start < (i + 1) * TILE_ROWS by LANES:
            mask = f_le(f_load(lower_bounds + start), f_broadcast(lanes.threshold[pairs[i] % LANES]))
            i_compress_store(surviving_rows + survivor_count, i_add(i_load(LANE_INDICES), i_broadcast(start)), mask)
            survivor_count += count_bits(mask)
    for i in range(survivor_count):
        bound_index = surviving_rows[i]
        pair = pairs[bound_index // TILE_ROWS]
        state = states + pair % LANES
        candidate_index = state.candidate_count
        state.lower_bounds[candidate_index] = lower_bounds[bound_index] if lower_bounds[bound_index] > 0 else 0
        state.positions[candidate_index] = pair // LANES * TILE_ROWS + bound_index % TILE_ROWS
        state.candidate_count = candidate_index + 1
        if candidate_index >= capacity:
            _compact_candidates(state)
    return 0


cdef inline int _append_bucket_rows(
    _ScanPacketWorkspace* packets, _QuantizedQueryLanes* lanes, Py_ssize_t survivor_count,
    const float* threshold_estimates, bint is_within_estimate,
) except -1 nogil:
    """Append the passing rows of the surviving tiles: those within each lane's threshold estimate, or the others."""
    cdef Py_ssize_t i, batch_size, pair_count = 0
    cdef uint32_t mask, active_lanes = make_prefix_mask(lanes.query_count)
    cdef uint32_t inverted_lanes = 0 if is_within_estimate else active_lanes
    cdef f32v bound
    cdef i32v tile_pairs
    for i in range(lanes.query_count):
        lanes.threshold[i] = lanes.states[i].threshold
    cdef f32v threshold = f_load(lanes.threshold), estimate = f_load(threshold_estimates)
    for i in range(survivor_count):
        bound = f_load(packets.tile_lower_bounds + i * LANES)
        mask = f_le(bound, threshold) & (f_le(bound, estimate) ^ inverted_lanes) & active_lanes
        tile_pairs = i_add(i_load(LANE_INDICES), i_broadcast(packets.surviving_tiles[i] * LANES))
        i_compress_store(packets.pairs + pair_count, tile_pairs, mask)
        pair_count += count_bits(mask)
    for i from 0 <= i < pair_count by _PAIR_BATCH_SIZE:
        batch_size = min(pair_count - i, <Py_ssize_t>_PAIR_BATCH_SIZE)
        _append_pair_rows(packets, lanes, packets.pairs + i, batch_size)
    cdef int64_t work_per_pair = packets.rows.word_count + 8  # approximate nanoseconds
    lanes.states.context.node_bound_count += pair_count
    return record_work(lanes.states.context, pair_count * work_per_pair)  # checks for Ctrl-C


cdef int _process_buckets(
    _ScanPacketWorkspace* packets, _QuantizedQueryLanes* lanes, const uint32_t* max_totals, Py_ssize_t start_tile,
    Py_ssize_t tile_count,
) except -1 nogil:
    """Turn the largest totals of one pass into candidates, for one vector of queries.

    Without `preserves_order`, the quantized vectors bound the metric only from below, so a query's k-th upper bound is
    only an estimate of the threshold. Such a query first refines the tiles within that estimate, which gives a valid
    threshold for the other tiles.
    """
    cdef QueryState* states = lanes.states
    cdef Py_ssize_t i, k = states.context.effective_k
    cdef Py_ssize_t survivor_count = _filter_buckets(packets, lanes[0], max_totals, start_tile, tile_count)
    cdef Py_ssize_t insert_count = reduce_keys_by_min(
        packets.tile_upper_bounds, survivor_count, _INSERTED_UPPER_BOUNDS_PER_NEIGHBOR * k
    )
    insert_lane_keys(lanes.upper_bounds, k, packets.tile_upper_bounds, insert_count)

    cdef const float* kth_upper_bounds = lanes.upper_bounds + (k - 1) * LANES
    cdef float threshold_estimates[LANES]
    cdef uint32_t estimated_lanes = 0
    f_store(threshold_estimates, f_broadcast(FLOAT_MAX))
    for i in range(lanes.query_count):
        if states[i].preserves_order:
            update_threshold_from_upper_bound(states + i, kth_upper_bounds[i])
        elif kth_upper_bounds[i] < states[i].threshold:
            threshold_estimates[i] = kth_upper_bounds[i]
            estimated_lanes |= 1 << i
    _append_bucket_rows(packets, lanes, survivor_count, threshold_estimates, True)
    if not estimated_lanes:
        return 0
    while estimated_lanes:
        refine_best_candidates(states + find_lowest_bit(estimated_lanes))
        estimated_lanes &= estimated_lanes - 1
    return _append_bucket_rows(packets, lanes, survivor_count, threshold_estimates, False)


cdef int _scan_with_packets(
    const _ScanWorkspace* workspace, QueryState* states, Py_ssize_t query_count
) except -1 nogil:
    """Filter all rows for a group of quantized queries."""
    cdef _ScanPacketWorkspace* packets = workspace.packets
    cdef const _QuantizedRows* rows = packets.rows
    cdef Py_ssize_t q, start_tile, tile_count, total_tile_count = ceil_div(packets.merged_list.row_count, TILE_ROWS)
    cdef Py_ssize_t pass_tile_count = _get_pass_tile_count(rows, _MAX_PACKET_PASS_TILES)
    for q from 0 <= q < query_count by LANES:
        _load_query_lanes(workspace, q, min(query_count - q, <Py_ssize_t>LANES))
    for start_tile from 0 <= start_tile < total_tile_count by pass_tile_count:
        tile_count = min(pass_tile_count, total_tile_count - start_tile)
        for q from 0 <= q < query_count by LANES:
            if q % TILE_ROWS == 0:
                _compute_max_totals(rows, _get_packet_codes(packets, q), start_tile, tile_count, packets.max_totals)
            _process_buckets(
                packets, packets.query_lanes + q // LANES, packets.max_totals + q % TILE_ROWS, start_tile, tile_count
            )
        record_work(states.context, query_count * tile_count * _estimate_tile_work(rows))
    if total_tile_count > pass_tile_count:  # later passes may have tightened the thresholds
        for q in range(query_count):
            prune_candidates(states + q)
    states.context.scanned_count += query_count * packets.merged_list.row_count
    return 0
