# The second stage of the filter: from the tiles that the micro-kernel could not prune to each query's candidate buffer.
#
# An order-preserving query tightens its threshold without any exact distance. It has about 3k slots, and each slot
# holds the smallest upper bound of the rows assigned to it, round-robin by tile. Different slots hold different rows,
# so the k-th smallest slot bounds the k-th neighbor's distance. An exact top-k list measured slower: it is truncated
# many times while the threshold is still loose, and its updates form a dependency chain.

cdef enum:
    _UPPER_BOUND_SLOTS_PER_NEIGHBOR = 3
    _LARGE_K_ROW_RATIO = 16  # k is large if the index has fewer than this many rows for each neighbor
    _EARLY_REFINE_CANDIDATES_PER_NEIGHBOR = 3


cdef int _create_scan_states(QueryState* states, Py_ssize_t count, Scratch scratch) except -1:
    """Allocate the `index_state` of each query."""
    cdef Py_ssize_t i, k = states.context.effective_k
    cdef Py_ssize_t slot_count = max(ceil_div(_UPPER_BOUND_SLOTS_PER_NEIGHBOR * k, TILE_ROWS), 1) * TILE_ROWS
    cdef Py_ssize_t stride = slot_count + MAX_LANES
    # If a large fraction of the rows are neighbors, an early update of the threshold prunes few.
    cdef bint is_k_large = _LARGE_K_ROW_RATIO * k > states.context.storage.rows.row_count
    cdef float* upper_bounds = <float*>scratch.allocate(count * (stride * sizeof(float) + sizeof(_ScanQueryState)))
    cdef _ScanQueryState* scan_states = <_ScanQueryState*>(upper_bounds + count * stride)
    for i in range(count):
        scan_states[i].upper_bounds = upper_bounds + i * stride
        scan_states[i].upper_bound_count = slot_count
        scan_states[i].upper_bound_update_interval = 2 * k if is_k_large else k // 2
        states[i].index_state = scan_states + i
    return 0


cdef inline void _reset_scan_state(QueryState* state) noexcept nogil:
    cdef _ScanQueryState* scan_state = _get_scan_state(state)
    cdef Py_ssize_t i
    scan_state.next_slot_group = 0
    scan_state.new_upper_bound_count = 0
    scan_state.assigned_center_distance = INFINITY
    for i from 0 <= i < scan_state.upper_bound_count by LANES:
        f_store(scan_state.upper_bounds + i, f_broadcast(FLOAT_MAX))


cdef inline void _update_threshold_from_slots(QueryState* state) noexcept nogil:
    cdef _ScanQueryState* scan_state = _get_scan_state(state)
    cdef float kth_upper_bound
    if scan_state.new_upper_bound_count:
        scan_state.new_upper_bound_count = 0
        kth_upper_bound = select_approximate_kth(
            scan_state.upper_bounds, scan_state.upper_bound_count, state.context.effective_k
        )
        update_threshold_from_upper_bound(state, kth_upper_bound)


cdef inline void _update_kernel_threshold(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _QuantizedQuery* query
) noexcept nogil:
    """Convert the query's pruning threshold to the units of the micro-kernel."""
    cdef float min_clipped_difference, threshold = min(query.state.threshold - query.offset, FLOAT_MAX)
    if rows.quantizer != _DOT:
        # The smallest corrections of the list replace each row's own, so that the kernel can test integer totals.
        min_clipped_difference = max(query.clipped_sum - inverted_list.max_clipped_sum, <float>0)
        threshold += inverted_list.max_quantization_error - min_clipped_difference * rows.round_down_factor
        threshold /= query.scale * rows.round_down_factor
        if rows.quantizer == _SAD:
            threshold += 1  # a margin of one code unit for the rounding above
    query.kernel_threshold = threshold


cdef inline void _bound_surviving_rows(
    _QuantizerKind quantizer, const _QuantizedRows* rows, const _InvertedList* inverted_list, _QuantizedQuery query,
    _SurvivingTiles* survivors, bint has_conditions,
) noexcept nogil:
    """Replace `survivors.results` by the rows' lower bounds, and merge their upper bounds into the query's slots.

    With `has_conditions`, both bounds are infinite unless the row is within the threshold and passes the row filter.
    """
    cdef QueryState* state = query.state
    cdef _ScanQueryState* scan_state = _get_scan_state(state)
    cdef bint has_upper_bounds = quantizer != _BITS and state.preserves_order and state.context.effective_k
    cdef Py_ssize_t start, i, v, tile_start, tile_count = survivors.count, new_count = 0
    cdef Py_ssize_t position_of_tile_zero = inverted_list.start_position - inverted_list.first_tile * TILE_ROWS
    cdef uint32_t mask
    cdef Py_ssize_t slot_group = scan_state.next_slot_group
    cdef Py_ssize_t slot_group_count = scan_state.upper_bound_count // TILE_ROWS
    cdef const float* row_corrections = rows.row_corrections
    cdef const float* row_norms = rows.row_norms
    cdef const float* corrections
    cdef float* slots = scan_state.upper_bounds
    cdef float* result
    cdef float round_down_factor = rows.round_down_factor, max_norm = inverted_list.max_norm
    cdef f32v slot_minima[TILE_VECTORS]
    cdef f32v bound, upper_bound, norm_correction = f_broadcast(0), threshold = f_broadcast(state.threshold)
    cdef f32v scaled_error = f_broadcast(query.scale * query.quantization_error)
    cdef f32v max_residual_distance = f_broadcast(get_max_residual_distance(state, inverted_list.max_residual_norm))
    # The outer loop is over slot groups, so that their running minima stay in registers.
    for start in range(min(tile_count, slot_group_count)):
        for v in range(TILE_VECTORS):
            slot_minima[v] = f_load(slots + slot_group * TILE_ROWS + v * LANES)
        for i from start <= i < tile_count by slot_group_count:
            for v in range(TILE_VECTORS):
                tile_start = <Py_ssize_t>survivors.tiles[i] * TILE_ROWS
                result = survivors.results + i * TILE_ROWS + v * LANES
                corrections = row_corrections + 2 * tile_start + v * LANES
                if quantizer == _DOT:
                    bound = f_load(result)
                else:
                    bound = _apply_row_corrections(quantizer, i_load(result), corrections, &query)
                bound = f_add(bound, f_broadcast(query.offset))
                if quantizer == _BITS and state.context.transform == ODDS:
                    bound = _compute_jaccard_bound(bound, corrections, query.set_bit_count)
                if quantizer == _DOT:
                    norm_correction = _compute_norm_correction(
                        f_load(corrections), f_load(row_norms + tile_start + v * LANES), max_norm, scaled_error
                    )
                    f_store(result, f_add(bound, norm_correction))
                else:
                    f_store(result, bound)
                if has_conditions:
                    mask = f_le(f_load(result), threshold)
                    if mask:
                        mask = select_allowed_lanes(state, position_of_tile_zero + tile_start + v * LANES, mask)
                    f_store(result, f_select_lanes(mask, f_load(result), f_broadcast(INFINITY)))
                    bound = f_select_lanes(mask, bound, f_broadcast(INFINITY))
                if has_upper_bounds:
                    upper_bound = _compute_quantized_upper_bound(
                        quantizer, round_down_factor, f_sub(bound, norm_correction), corrections, &query
                    )
                    upper_bound = f_add(f_abs(upper_bound), max_residual_distance)
                    # Not f_min: the upper bound of a padding row may be NaN.
                    slot_minima[v] = f_select_le(upper_bound, slot_minima[v], upper_bound, slot_minima[v])
                    new_count += count_bits(f_le(upper_bound, threshold))
        for v in range(TILE_VECTORS):
            f_store(slots + slot_group * TILE_ROWS + v * LANES, slot_minima[v])
        slot_group = slot_group + 1 if slot_group + 1 < slot_group_count else 0
    scan_state.next_slot_group = slot_group
    scan_state.new_upper_bound_count += new_count


cdef inline Py_ssize_t _filter_surviving_tiles(
    const _SurvivingTiles* survivors, float threshold, uint8_t* kept_indices
) noexcept nogil:
    """Write the indexes of the survivors that have a lower bound within `threshold`, and return their count."""
    cdef Py_ssize_t i, offset, kept_count = 0
    cdef f32v min_bound
    for i in range(survivors.count):
        min_bound = f_load(survivors.results + i * TILE_ROWS)
        for offset from LANES <= offset < TILE_ROWS by LANES:
            min_bound = f_min(min_bound, f_load(survivors.results + i * TILE_ROWS + offset))
        kept_indices[kept_count] = i
        kept_count += f_le(min_bound, f_broadcast(threshold)) != 0
    return kept_count


cdef int _compact_candidates(QueryState* state) except -1 nogil:
    """Free space in a full candidate buffer by pruning and, if it is still three quarters full, by refining."""
    prune_candidates(state)
    if 4 * state.candidate_count > 3 * state.context.candidate_capacity:
        refine_best_candidates(state)
    return 0


cdef inline int _append_surviving_rows(
    const _InvertedList* inverted_list, QueryState* state, _SurvivingTiles* survivors, bint refine_early,
    const int32_t* gathered_positions,
) except -1 nogil:
    """`refine_early` is for BITS: it has no upper bounds, but lower bounds so tight that early refinement is cheap."""
    cdef uint8_t kept_indices[_MAX_PASS_TILES]
    cdef Py_ssize_t i, j, offset, position, previous_count, capacity = state.context.candidate_capacity
    cdef Py_ssize_t position_of_tile_zero = inverted_list.start_position - inverted_list.first_tile * TILE_ROWS
    cdef const float* tile_bounds
    cdef f32v bounds
    for i in range(_filter_surviving_tiles(survivors, state.threshold, kept_indices)):
        tile_bounds = survivors.results + kept_indices[i] * TILE_ROWS
        position = position_of_tile_zero + <Py_ssize_t>survivors.tiles[kept_indices[i]] * TILE_ROWS
        previous_count = state.candidate_count
        for offset from 0 <= offset < TILE_ROWS by LANES:
            bounds = f_load(tile_bounds + offset)
            append_candidates(state, bounds, position + offset, f_le(bounds, f_broadcast(state.threshold)))
        if gathered_positions != NULL:
            for j in range(previous_count, state.candidate_count):
                state.positions[j] = gathered_positions[state.positions[j]]
        if state.candidate_count >= capacity:
            _compact_candidates(state)
    if refine_early and state.candidate_count > _EARLY_REFINE_CANDIDATES_PER_NEIGHBOR * state.context.effective_k > 0:
        refine_best_candidates(state)
    return 0


cdef int _process_surviving_tiles(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, _QuantizedQuery* queries,
    _SurvivingTiles* survivors, Py_ssize_t query_count, const int32_t* gathered_positions,
) except -1 nogil:
    """Each stage is a loop over all queries, so that the processor overlaps their dependency chains.

    `gathered_positions` is NULL, or the storage position of each row of a list that holds only allowed rows.
    """
    cdef bint has_conditions = queries.state.context.has_conditions and gathered_positions == NULL
    cdef uint32_t remaining, survivor_mask = 0, update_mask = 0  # one bit for each query
    cdef const _ScanQueryState* scan_state
    cdef Py_ssize_t i
    for i in range(query_count):
        survivor_mask |= (survivors[i].count != 0) << i
    remaining = survivor_mask
    while remaining:
        i = find_lowest_bit(remaining)
        remaining &= remaining - 1
        if has_conditions:  # constant arguments specialize the inlined code
            _bound_surviving_rows(rows.quantizer, rows, inverted_list, queries[i], survivors + i, True)
        elif rows.quantizer == _DOT:
            _bound_surviving_rows(_DOT, rows, inverted_list, queries[i], survivors + i, False)
        else:
            _bound_surviving_rows(rows.quantizer, rows, inverted_list, queries[i], survivors + i, False)
        scan_state = _get_scan_state(queries[i].state)
        update_mask |= (scan_state.new_upper_bound_count > scan_state.upper_bound_update_interval) << i
    while update_mask:
        i = find_lowest_bit(update_mask)
        update_mask &= update_mask - 1
        _update_threshold_from_slots(queries[i].state)
    while survivor_mask:
        i = find_lowest_bit(survivor_mask)
        survivor_mask &= survivor_mask - 1
        _append_surviving_rows(
            inverted_list, queries[i].state, survivors + i, rows.quantizer == _BITS, gathered_positions
        )
        _update_kernel_threshold(rows, inverted_list, queries + i)
    return 0
