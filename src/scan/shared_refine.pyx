# Cache-blocked refinement for a query group whose candidates overlap: a row is read from memory for the first query
# that needs it, and from the cache for the others. Each query defers the candidates that it will probably have to
# refine, and stores their positions after the end of its candidate buffer. They are then refined in one of two ways.
#
# By block       Rows are assigned to DistanceBlocks in the order in which queries first need them. That groups the
#                most needed rows, and the rows of one cluster, so each query finds its rows in few blocks.
# By row range   All queries refine their rows in one cache-sized range of storage positions, then in the next.

cdef enum:
    _MIN_PAIRS_PER_ROW = 4  # (query, row) pairs for the average row, and for the average nonzero row mask
    _ROW_RANGE_BYTES = 1 << 19
    _MIN_CANDIDATES_PER_RANGE = 2 * D_LANES  # for the average query
    _MIN_ROW_RANGE_COUNT = 3
    _NEIGHBORS_PER_SURPLUS = 64  # with 16-bit codes, one more row is deferred for this many neighbors

# Quantization errors mostly cancel, so a reduced distance is about midway between its two bounds. The threshold is a
# little above the k-th upper bound, so the final threshold is a little under halfway from the k-th lower bound to it.
cdef double _FINAL_THRESHOLD_FRACTION = 0.4


cdef inline int32_t* _get_deferred_positions(const QueryState* state) noexcept nogil:
    return state.positions + state.candidate_count


cdef inline float _estimate_final_threshold(QueryState* state, bint has_int16_codes) noexcept nogil:
    """The estimate affects only speed: candidates above it stay in the buffer, and are refined later if necessary."""
    cdef Py_ssize_t k = state.context.effective_k
    if has_int16_codes and 0 < k < state.candidate_count:  # the bounds are so tight that few others are needed
        return select_approximate_kth(state.lower_bounds, state.candidate_count, k, _NEIGHBORS_PER_SURPLUS)
    if not should_refine_incrementally(state):
        return INFINITY
    cdef float kth_bound = select_approximate_kth(state.lower_bounds, state.candidate_count, k)
    if state.preserves_order and state.residual_norm == 0:
        return kth_bound + _FINAL_THRESHOLD_FRACTION * (state.threshold - kth_bound)
    return kth_bound


cdef Py_ssize_t _defer_candidates(QueryState* state, bint has_int16_codes) except -1 nogil:
    """Defer the candidates within the estimated final threshold, and return their count."""
    cdef float estimate = _estimate_final_threshold(state, has_int16_codes)
    cdef Py_ssize_t deferred_count = partition_candidates(state, estimate, state.threshold)
    cdef Collector* collector = &state.collector
    cdef Py_ssize_t required_capacity = collector.count + deferred_count
    memcpy(_get_deferred_positions(state), state.context.selected_positions, deferred_count * sizeof(int32_t))
    if required_capacity > collector.capacity:  # a collector that fills up midway would sort its neighbors twice
        resize_collector(collector, max(5 * required_capacity // 4, 2 * collector.capacity))
    return deferred_count


cdef _BlockSchedule* _create_block_schedule(
    const SearchContext* context, Py_ssize_t query_count, Scratch scratch
) except NULL nogil:
    cdef _BlockSchedule* schedule = <_BlockSchedule*>scratch.allocate(sizeof(_BlockSchedule))
    cdef Py_ssize_t row_count = context.storage.rows.row_count
    schedule.block_slots = <uint32_t*>scratch.allocate(row_count * sizeof(uint32_t))
    schedule.positions = <int32_t*>scratch.allocate(row_count * sizeof(int32_t))
    # The second limit keeps `row_masks` no larger than the candidate buffers.
    schedule.max_block_count = min(ceil_div(row_count, BLOCK_ROWS), context.candidate_capacity)
    schedule.row_masks = <uint64_t*>scratch.allocate(schedule.max_block_count * query_count * sizeof(uint64_t))
    schedule.block = create_distance_block(query_count, scratch)
    return schedule


cdef bint _assign_rows_to_blocks(
    _BlockSchedule* schedule, const QueryState* states, Py_ssize_t query_count, const Py_ssize_t* deferred_counts
) noexcept nogil:
    """Schedule the deferred candidates, and return whether they overlap enough for blocks to be faster."""
    cdef uint32_t* block_slots = schedule.block_slots
    cdef int32_t* scheduled_positions = schedule.positions
    cdef const int32_t* positions
    cdef Py_ssize_t q, i, position_count = 0, pair_count = 0, nonzero_mask_count = 0
    cdef int32_t position
    cdef uint32_t slot
    memset(block_slots, 0xFF, states.context.storage.rows.row_count * sizeof(uint32_t))
    for q in range(query_count):
        positions = _get_deferred_positions(states + q)
        pair_count += deferred_counts[q]
        for i in range(deferred_counts[q]):  # branch-free: only an unassigned row has a slot above position_count
            position = positions[i]
            slot = block_slots[position]
            scheduled_positions[position_count] = position
            block_slots[position] = min(slot, <uint32_t>position_count)
            position_count += slot > position_count
    schedule.position_count = position_count
    if pair_count < _MIN_PAIRS_PER_ROW * position_count or position_count > BLOCK_ROWS * schedule.max_block_count:
        return False

    cdef Py_ssize_t mask_count = ceil_div(position_count, BLOCK_ROWS) * query_count
    memset(schedule.row_masks, 0, mask_count * sizeof(uint64_t))
    for q in range(query_count):
        positions = _get_deferred_positions(states + q)
        for i in range(deferred_counts[q]):
            slot = block_slots[positions[i]]
            schedule.row_masks[slot // BLOCK_ROWS * query_count + q] |= <uint64_t>1 << (slot % BLOCK_ROWS)
    for i in range(mask_count):
        nonzero_mask_count += schedule.row_masks[i] != 0
    return pair_count >= _MIN_PAIRS_PER_ROW * nonzero_mask_count


cdef inline int _refine_block(
    DistanceBlock* block, const uint64_t* row_masks, QueryState* states, Py_ssize_t query_count
) except -1 nogil:
    cdef Py_ssize_t q, pair_count, start = 0
    block.query_count = 0
    for q in range(query_count):
        block.queries[block.query_count] = &states[q].query
        block.row_masks[block.query_count] = row_masks[q]
        block.query_count += row_masks[q] != 0
    compute_block_distances(states.context.storage, block)
    for q in range(query_count):
        pair_count = count_bits64(row_masks[q])
        if pair_count:
            refine_candidates(states + q, block.pair_positions + start, pair_count, block.pair_distances + start)
        start += pair_count
    return 0


cdef int _refine_by_block(const _BlockSchedule* schedule, QueryState* states, Py_ssize_t query_count) except -1 nogil:
    cdef DistanceBlock* block = schedule.block
    cdef Py_ssize_t start, remaining_count
    for start from 0 <= start < schedule.position_count by BLOCK_ROWS:
        remaining_count = schedule.position_count - start
        block.row_positions = schedule.positions + start
        block.row_count = min(remaining_count, <Py_ssize_t>BLOCK_ROWS)
        block.next_row_count = min(remaining_count - block.row_count, <Py_ssize_t>BLOCK_ROWS)
        _refine_block(block, schedule.row_masks + start // BLOCK_ROWS * query_count, states, query_count)
    return 0


cdef int _refine_by_row_range(
    QueryState* states, Py_ssize_t query_count, Py_ssize_t* deferred_counts, Py_ssize_t range_count
) except -1 nogil:
    """The result is correct for any order of the deferred positions, and fast if they ascend.

    Ranges are taken from the last to the first, because a distance function writes past the end of its positions.
    """
    cdef int32_t* positions
    cdef Py_ssize_t q, range_index, range_start, start
    for range_index in reversed(range(range_count)):
        range_start = states.context.storage.rows.row_count * range_index // range_count
        for q in range(query_count):
            positions = _get_deferred_positions(states + q)
            start = deferred_counts[q]
            # Take whole vectors of rows, each in the range of its middle row.
            while start and positions[max(start - D_LANES // 2, 0)] >= range_start:
                start = max(start - D_LANES, 0)
            if start < deferred_counts[q]:
                refine_candidates(states + q, positions + start, deferred_counts[q] - start)
            deferred_counts[q] = start
    return 0


cdef int _refine_shared_candidates(
    _ScanWorkspace* workspace, QueryState* states, Py_ssize_t query_count, bint has_int16_codes
) except -1 nogil:
    """Refine the group's most promising candidates together, if it has at least one candidate for each stored row."""
    cdef const Matrix* stored_rows = &states.context.storage.rows
    cdef bint can_use_blocks = supports_blocked_refinement(states.context.storage)
    cdef Py_ssize_t* deferred_counts = workspace.deferred_counts
    cdef Py_ssize_t q, candidate_count = 0
    for q in range(query_count):
        candidate_count += states[q].candidate_count
        if states[q].query.has_categorical_or_nan:
            can_use_blocks = False
    cdef Py_ssize_t range_count = min(
        stored_rows.row_count * stored_rows.row_bytes // _ROW_RANGE_BYTES,
        candidate_count // (_MIN_CANDIDATES_PER_RANGE * query_count),
    )
    if candidate_count < stored_rows.row_count or not (can_use_blocks or range_count >= _MIN_ROW_RANGE_COUNT):
        return 0

    for q in range(query_count):
        deferred_counts[q] = _defer_candidates(states + q, has_int16_codes)
    if can_use_blocks and workspace.block_schedule == NULL:
        workspace.block_schedule = _create_block_schedule(
            states.context, workspace.group_size, <Scratch>states.collector.scratch
        )
    if can_use_blocks and _assign_rows_to_blocks(workspace.block_schedule, states, query_count, deferred_counts):
        _refine_by_block(workspace.block_schedule, states, query_count)
    else:
        _refine_by_row_range(states, query_count, deferred_counts, max(range_count, 1))
    for q in range(query_count):
        prune_with_collector(states + q)
    return 0
