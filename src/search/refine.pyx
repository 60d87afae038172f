# Refinement: compute the exact distances of candidates, smallest lower bounds first, and add them to the collector
# (multi-step k-nearest-neighbor search; Seidl and Kriegel, 1998).

cdef inline int add_duplicates(
    Collector* collector, const RowStorage* storage, Py_ssize_t position, double distance
) except -1 nogil:
    """Add the duplicates of the representative at `position`. They have ascending row ids, so stop at a rejection."""
    cdef Py_ssize_t duplicate, start = storage.duplicate_offsets[position]
    cdef Py_ssize_t stop = storage.duplicate_offsets[position + 1], remaining_count = stop - start
    if 0 < collector.large_group_size <= stop - start + 1:
        remaining_count = collector.k
        if collector.row_filter.conditions != NULL:  # only the rows that qualify show that the group is large
            remaining_count = max(collector.k, collector.large_group_size)
    for duplicate in range(start, stop):
        # With k of them added, `worst_neighbor` can reject farther groups, and with `max_count` the rest of this one.
        if collector.k and duplicate - start in (collector.k, collector.max_count):
            sort_if_amortized(collector)
        if remaining_count == 0 or not add_neighbor(collector, distance, storage.row_ids[duplicate]):
            break
        remaining_count -= is_row_allowed(collector.row_filter, storage.row_ids[duplicate])
    return 0


cdef inline int refine_candidates(
    QueryState* state, int32_t* positions, Py_ssize_t count, const double* known_distances=NULL
) except -1 nogil:
    """Add the rows at `positions` to the collector. Their distances are computed unless `known_distances` is given."""
    cdef SearchContext* context = state.context
    cdef const RowStorage* storage = context.storage
    cdef const int32_t* row_ids = storage.row_ids
    cdef Collector* collector = &state.collector
    cdef Py_ssize_t i
    if collector.count + count > collector.capacity:
        ensure_collector_capacity(collector, count)
    cdef NeighborArrays new_neighbors = slice_neighbors(collector.neighbors, collector.count)
    if known_distances == NULL:
        context.distance_function(state, positions, count, new_neighbors.distances)
    else:
        for i from 0 <= i < count by D_LANES:
            d_store(new_neighbors.distances + i, d_load(known_distances + i))
    for i in range(count):
        new_neighbors.row_ids[i] = get_selected_index(row_ids, positions[i])
    if storage.duplicate_offsets != NULL:  # the collector overwrites `new_neighbors`
        memcpy(context.temp_distances, new_neighbors.distances, count * sizeof(double))
    add_written_neighbors(collector, count)
    if storage.duplicate_offsets != NULL:
        for i in range(count):
            add_duplicates(collector, storage, positions[i], context.temp_distances[i])
    context.refined_count += count
    return record_work(context, count * context.work_per_distance)


cdef inline void prune_with_collector(QueryState* state) noexcept nogil:
    """Update the threshold from the neighbors found so far, and drop the candidates above it."""
    if state.context.effective_k:
        sort_if_amortized(&state.collector)
        update_threshold_from_collector(state)
    prune_candidates(state)


cdef int refine_up_to_cutoff(QueryState* state, float cutoff) except -1 nogil:
    """Refine the candidates whose lower bound is at most `cutoff`, then prune the others."""
    cdef Py_ssize_t selected_count = partition_candidates(state, cutoff, state.threshold)
    refine_candidates(state, state.context.selected_positions, selected_count)
    state.collector.refinement_budget -= selected_count
    prune_with_collector(state)
    return 0


cdef int refine_best_candidates(QueryState* state) except -1 nogil:
    """Refine the candidates with the smallest bounds, to tighten the threshold. Leaves the buffer at most half full.

    If the query has exceeded its budget, abandon it instead; see fallback.pyx.
    """
    cdef Py_ssize_t effective_k = state.context.effective_k
    if state.collector.refinement_budget + state.collector.count < 0:
        state.collector.is_abandoned = True
        state.candidate_count = 0
        state.threshold = 0  # so that the filter ends quickly
        return 0
    if 0 < effective_k < state.candidate_count:
        refine_up_to_cutoff(state, select_approximate_kth(state.lower_bounds, state.candidate_count, effective_k))
        if 2 * state.candidate_count <= state.context.candidate_capacity:
            return 0
    return refine_up_to_cutoff(state, INFINITY)


cdef inline bint should_refine_incrementally(const QueryState* state) noexcept nogil:
    """Return whether the final candidates are too many to refine at once. If not, their bounds are never read."""
    cdef Py_ssize_t effective_k = state.context.effective_k
    return effective_k and state.candidate_count > effective_k + effective_k // 4 + 4


cdef inline int finalize_queries(QueryState* states, Py_ssize_t count) except -1 nogil:
    """Refine the remaining candidates, and sort the results.

    Each phase runs for all queries, so that the work of one hides the latency of another.
    """
    cdef Py_ssize_t i
    for i in range(count):
        if should_refine_incrementally(states + i):
            refine_best_candidates(states + i)
        refine_candidates(states + i, states[i].positions, states[i].candidate_count)
    for i in range(count):
        if not states[i].collector.skips_sort:
            sort_and_truncate(&states[i].collector)
    return 0
