# The masked scan (search/masked_scan.pyx) of inverted lists, which are pruned whole as in the quantized scan.

cdef _MaskedListScan* _create_masked_list_scan(
    MaskedScan* scan, const _QuantizedRows* rows, bint has_ball_bounds, Py_ssize_t query_count, Scratch scratch
) except NULL nogil:
    cdef _MaskedListScan* lists = <_MaskedListScan*>scratch.allocate(sizeof(_MaskedListScan))
    lists.scan = scan
    lists.rows = rows
    lists.has_ball_bounds = has_ball_bounds
    lists.offsets = <float*>scratch.allocate_zeros(round_up_to_lanes(rows.dims) * sizeof(float))
    lists.original_indices = <Py_ssize_t*>scratch.allocate(query_count * sizeof(Py_ssize_t))
    return lists


cdef inline bint _lacks_maskable_value(const Embedding* embedding, const QueryVector* query) noexcept nogil:
    """Return whether the query has a NaN whose coordinate would add to its quantized bounds."""
    cdef Py_ssize_t j
    if query.has_categorical_or_nan:
        for j in range(embedding.column_count):
            if query.values[j] != query.values[j] and embedding.max_missing_contribution[j] > 0:
                return True
    return False


cdef bint _can_prune_masked_list(const _MaskedListScan* lists, Py_ssize_t list_index, QueryState* state) noexcept nogil:
    """Test the list's box or ball, with each masked coordinate of the query moved into it."""
    cdef const _QuantizedRows* rows = lists.rows
    if rows.has_shared_center or not (lists.has_ball_bounds or rows.boxes != NULL):
        return False
    cdef const double* center = _get_list_center(rows, list_index)
    cdef Py_ssize_t j, maskable_count = min(rows.dims, lists.scan.embedding.column_count)
    for j in range(maskable_count):
        if not state.valid_mask[j]:
            state.coordinates[j] = center[j]
    cdef _VectorStats stats = _subtract_center(rows, state.coordinates, center, lists.offsets)
    if not lists.has_ball_bounds:
        for j in range(maskable_count):
            if not state.valid_mask[j]:
                lists.offsets[j] = _get_list_box(rows, list_index)[j]
    state.context.node_bound_count += 1
    return _compute_list_bound(rows, list_index, lists.offsets, stats, lists.has_ball_bounds) > state.threshold


cdef int _run_masked_scan(
    const _MaskedListScan* lists, QueryState* states, Py_ssize_t count, Py_ssize_t list_count, RowStripe stripe
) except -1 nogil:
    """Scan each query's assigned list first, and then the other lists that it cannot prune."""
    cdef Py_ssize_t q, list_index, selected_count, phase
    cdef const MaskedScan* scan = lists.scan
    cdef const _InvertedList* inverted_list
    cdef bint is_assigned_phase
    for q in range(count):
        load_masked_query(scan, states + q, scan.queries + q)
    for phase in range(2):
        is_assigned_phase = phase == 0
        for list_index from stripe.index <= list_index < list_count by stripe.count:
            selected_count = 0
            for q in range(count):
                if (states[q].assigned_partition == list_index) != is_assigned_phase:
                    continue
                if is_assigned_phase or not _can_prune_masked_list(lists, list_index, states + q):
                    scan.selected_queries[selected_count] = scan.queries + q
                    selected_count += 1
            record_work(states.context, count * (1 if is_assigned_phase else lists.rows.dims))
            if selected_count:
                inverted_list = lists.rows.lists + list_index
                scan_masked_rows(scan, inverted_list.start_position, inverted_list.row_count, selected_count)
        for q in range(count):
            refine_best_candidates(states + q)
    return 0
