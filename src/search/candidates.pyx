# The candidate buffer: the storage positions and lower bounds of the rows that passed the filter and await refinement.

cdef inline i32v get_nonnegative_bits(f32v values) noexcept nogil:
    """Clamp at 0, and return bit patterns that have the same order as the values."""
    cdef f32v clamped = f_max(values, f_broadcast(0))
    return i_and(f_to_bits(clamped), i_broadcast(INT32_MAX))  # the maximum may be -0.0


cdef inline bint is_position_allowed(const QueryState* state, Py_ssize_t position) noexcept nogil:
    """Return whether the indexed row at `position`, or one of its duplicates, meets the conditions of the row filter.

    Only rows within the threshold are tested. They are looked up by row id, so a mask needs no permutation.
    """
    cdef const RowStorage* storage = state.context.storage
    cdef const RowFilter* row_filter = &state.collector.row_filter
    cdef bint is_allowed = meets_conditions(row_filter, storage.row_ids[position])
    cdef Py_ssize_t duplicate
    if storage.duplicate_offsets != NULL and not is_allowed:
        for duplicate in range(storage.duplicate_offsets[position], storage.duplicate_offsets[position + 1]):
            if meets_conditions(row_filter, storage.row_ids[duplicate]):
                return True
    return is_allowed


cdef uint32_t select_allowed_lanes(const QueryState* state, Py_ssize_t first_position, uint32_t mask) noexcept nogil:
    """Return the bits of `mask` whose rows pass is_position_allowed. Bit i is the row at `first_position + i`."""
    cdef uint32_t allowed_mask = 0
    cdef int lane
    while mask:
        lane = find_lowest_bit(mask)
        mask &= mask - 1
        allowed_mask |= <uint32_t>is_position_allowed(state, first_position + lane) << lane
    return allowed_mask


cdef inline void append_candidates(
    QueryState* state, f32v lower_bounds, Py_ssize_t first_position, uint32_t mask
) noexcept nogil:
    """Append the lanes in `mask`. Lane i is the row at `first_position + i`."""
    cdef Py_ssize_t count = state.candidate_count
    i_compress_store(state.lower_bounds + count, get_nonnegative_bits(lower_bounds), mask)
    i_compress_store(state.positions + count, i_add(i_load(LANE_INDICES), i_broadcast(first_position)), mask)
    state.candidate_count = count + count_bits(mask)


cdef inline Py_ssize_t partition_candidates(QueryState* state, float selection_cutoff, float threshold) noexcept nogil:
    """Drop the candidates above `threshold`, and move those up to `selection_cutoff` to `selected_positions`.

    Return the number moved. A negative `selection_cutoff` selects none.
    """
    cdef Py_ssize_t i, selected_count = 0, kept_count = 0, count = state.candidate_count
    cdef float* lower_bounds = state.lower_bounds
    cdef int32_t* positions = state.positions
    cdef uint32_t kept_mask, selected_mask
    cdef f32v bound_vector
    cdef i32v position_vector
    for i from 0 <= i < count by LANES:
        bound_vector = f_load(lower_bounds + i)
        position_vector = i_load(positions + i)
        kept_mask = f_le(bound_vector, f_broadcast(threshold)) & make_prefix_mask(count - i)
        if selection_cutoff >= 0:
            selected_mask = f_le(bound_vector, f_broadcast(selection_cutoff)) & kept_mask
            i_compress_store(state.context.selected_positions + selected_count, position_vector, selected_mask)
            selected_count += count_bits(selected_mask)
            kept_mask &= ~selected_mask
        i_compress_store(lower_bounds + kept_count, f_to_bits(bound_vector), kept_mask)
        i_compress_store(positions + kept_count, position_vector, kept_mask)
        kept_count += count_bits(kept_mask)
    state.candidate_count = kept_count
    return selected_count


cdef inline void prune_candidates(QueryState* state) noexcept nogil:
    """Drop the candidates whose lower bound exceeds the current threshold."""
    partition_candidates(state, -1, state.threshold)
