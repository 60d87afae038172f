# The passes of one query over the segments.
#
# A k-nearest search starts with a speculative pass, which keeps a few more than k of the smallest lower bounds and
# refines them only at the end. If the resulting threshold prunes every discarded row, the result is exact. Otherwise,
# as with many tied rows, a full pass starts from that threshold and refines as it goes. A radius search needs only the
# full pass.

cdef inline void _prepare_segment(_SparseWorkspace* workspace, Py_ssize_t segment_index) noexcept nogil:
    """Look up the query's terms one segment early, and prefetch their offsets two early, to hide the cache misses."""
    cdef Py_ssize_t next_index = segment_index + workspace.stripe.count
    if next_index < workspace.segment_count:
        _prefetch_term_offsets(workspace.segments + next_index, &workspace.query)
    if segment_index < workspace.segment_count:
        _lookup_postings(workspace.segments[segment_index], workspace.query, &workspace.next_terms)


cdef int _filter_segments(QueryState* state, _SparseWorkspace* workspace, bint is_speculative) except -1 nogil:
    cdef const _Segment* segment
    cdef _SparseBoundKind bound_kind = workspace.metric.bound_kind
    cdef RowStripe stripe = workspace.stripe
    cdef Py_ssize_t segment_index
    _prepare_segment(workspace, stripe.index)
    for segment_index from stripe.index <= segment_index < workspace.segment_count by stripe.count:
        segment = workspace.segments + segment_index
        workspace.terms, workspace.next_terms = workspace.next_terms, workspace.terms
        _defer_longest_term(state, segment, workspace)
        record_work(state.context, _accumulate_scores(segment, &workspace.query, &workspace.terms, workspace.scores))
        _prepare_segment(workspace, segment_index + stripe.count)
        state.context.scanned_count += segment.row_count
        # Constant arguments specialize the inlined code of the speculative pass.
        if not is_speculative:
            _filter_segment(state, segment, workspace, bound_kind, False)
        elif bound_kind == _COSINE_BOUND:
            _filter_segment(state, segment, workspace, _COSINE_BOUND, True)
        elif bound_kind == _L2_BOUND:
            _filter_segment(state, segment, workspace, _L2_BOUND, True)
        else:
            _filter_segment(state, segment, workspace, _L1_BOUND, True)
    return 0


cdef int _run_speculative_pass(QueryState* state, _SparseWorkspace* workspace) except -1 nogil:
    """Refine only the candidates with the smallest lower bounds. Return 1 if the result is provably exact.

    Otherwise return 0, and leave the collector empty, with the k-th distance found as its radius.
    """
    cdef Collector* collector = &state.collector
    _filter_segments(state, workspace, is_speculative=True)
    cdef float speculative_threshold = state.threshold  # every discarded row has a larger lower bound
    state.threshold = FLOAT_MAX
    finalize_queries(state, 1)
    update_threshold_from_collector(state)
    _update_jaccard_threshold(state, workspace.metric)
    if state.threshold <= speculative_threshold:
        workspace.oversampling = max(workspace.oversampling * _OVERSAMPLING_DECAY, <double>_MIN_OVERSAMPLING)
        return 1
    workspace.oversampling = min(2 * workspace.oversampling, <double>_MAX_OVERSAMPLING)
    reset_collector(collector, collector.worst_neighbor.distance, collector.row_filter)
    state.candidate_count = 0
    return 0


cdef int _search_segments(QueryState* state, _SparseWorkspace* workspace) except -1 nogil:
    """Leave the query's sorted result in its collector."""
    cdef Py_ssize_t extra_capacity = _get_oversampling_capacity(<Py_ssize_t>workspace.oversampling)
    state.context.candidate_capacity = workspace.base_capacity + extra_capacity
    if state.context.effective_k and _run_speculative_pass(state, workspace):
        return 0
    # A small buffer is refined sooner, and only refined rows can prune ties.
    state.context.candidate_capacity = workspace.base_capacity + _get_oversampling_capacity(_MIN_OVERSAMPLING)
    _update_jaccard_threshold(state, workspace.metric)
    _filter_segments(state, workspace, is_speculative=False)
    return finalize_queries(state, 1)
