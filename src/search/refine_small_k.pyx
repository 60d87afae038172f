# Batched refinement for small k, where each query has only a few candidates. One list of all (query, row) pairs fills
# the SIMD lanes of the distance kernel, and has no loop whose trip count changes from one query to the next.

cdef enum:
    _MAX_SMALL_K = 4
    _SMALL_K_BATCH_SIZE = 32  # queries
    _MAX_SMALL_K_CANDIDATES = 16  # of one query: for k <= _MAX_SMALL_K, any more are refined incrementally
    _SMALL_K_PAIR_CAPACITY = (_SMALL_K_BATCH_SIZE + 1) * _MAX_SMALL_K_CANDIDATES


cdef inline bint _try_select_single_neighbors(
    QueryState* states, Py_ssize_t count, const int32_t* state_indices, const int32_t* positions,
    const double* distances, Py_ssize_t pair_count,
) noexcept nogil:
    """Finish the collectors for k = 1 without a sort. Return False, with no pair added, if ties prevent that."""
    cdef const int32_t* row_ids = states.context.storage.row_ids
    cdef bint includes_ties = states.collector.max_count > 1
    cdef Py_ssize_t i, nearest_count = 0, found_count = 0
    if includes_ties:
        for i in range(count):
            if states[i].collector.count:
                return False
    for i in range(pair_count):
        update_single_neighbor(&states[state_indices[i]].collector, Neighbor(distances[i], row_ids[positions[i]]))
    for i in range(count):
        finalize_single_neighbor(&states[i].collector)
        found_count += states[i].collector.count
    if not includes_ties:
        return True
    for i in range(pair_count):
        nearest_count += distances[i] == states[state_indices[i]].collector.worst_neighbor.distance
    if nearest_count == found_count:
        return True
    for i in range(count):
        reset_collector(
            &states[i].collector, states[i].collector.worst_neighbor.distance, states[i].collector.row_filter
        )
    return False


cdef int _finalize_queries_small_k(QueryState* states, Py_ssize_t count) except -1 nogil:
    """Do the work of `finalize_queries`, for dense rows without duplicates."""
    cdef int32_t positions[_SMALL_K_PAIR_CAPACITY]
    cdef int32_t state_indices[_SMALL_K_PAIR_CAPACITY]
    cdef const QueryVector* queries[_SMALL_K_PAIR_CAPACITY]
    cdef double distances[_SMALL_K_PAIR_CAPACITY]
    cdef SearchContext* context = states.context
    cdef const int32_t* row_ids = context.storage.row_ids
    cdef QueryState* state
    cdef Py_ssize_t i, j, pair_count = 0
    cdef bint has_categorical_or_nan = False
    for i in range(count):
        state = states + i
        if should_refine_incrementally(state):
            finalize_queries(state, 1)
            continue
        for j from 0 <= j < _MAX_SMALL_K_CANDIDATES by LANES:
            i_store(positions + pair_count + j, i_load(state.positions + j))
            i_store(state_indices + pair_count + j, i_broadcast(i))
        pair_count += state.candidate_count
        has_categorical_or_nan |= state.query.has_categorical_or_nan
    for i in range(pair_count):
        queries[i] = &states[state_indices[i]].query
    compute_pair_distances(context.storage, queries, has_categorical_or_nan, positions, pair_count, distances)
    cdef bint is_finished = (
        states.collector.k == 1
        and _try_select_single_neighbors(states, count, state_indices, positions, distances, pair_count)
    )
    if not is_finished:
        for i in range(pair_count):
            add_neighbor(&states[state_indices[i]].collector, distances[i], row_ids[positions[i]])
        for i in range(count):
            sort_and_truncate(&states[i].collector)
    context.refined_count += pair_count
    return record_work(context, pair_count * context.work_per_distance)
