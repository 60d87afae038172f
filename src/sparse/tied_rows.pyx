# The rows of one segment at exactly a query's radius, for the sums of a large tie. A bit set holds them.
#
# Only a row that shares a term with the query needs refinement. Under cosine and Jaccard the others are all at distance
# 1. Under L1 and L2 their distances follow from their norms or from a sorted block, as in disjoint.pyx.

cdef enum:
    _WORD_ROWS = 32  # in one word of a bit set; a multiple of LANES


cdef inline uint32_t _make_word_mask(const _Segment* segment, Py_ssize_t word) noexcept nogil:
    """Return the bits of the word that stand for rows."""
    cdef Py_ssize_t row_count = min(segment.row_count - word * _WORD_ROWS, <Py_ssize_t>_WORD_ROWS)
    return <uint32_t>((<uint64_t>1 << row_count) - 1)


cdef void _mark_shared_rows(const _Segment* segment, const _SparseWorkspace* workspace, uint32_t* words) noexcept nogil:
    """Set the bits of the rows that may share a term with the query, and clear the others."""
    # A dense term has no posting list. An empty Jaccard query is at distance 0 from an empty row.
    cdef bint is_empty_set = workspace.metric.kind == JACCARD and workspace.query_norm == 0
    cdef bint marks_all_rows = workspace.terms.dense_count or is_empty_set
    cdef Py_ssize_t i, j
    cdef uint32_t row
    memset(words, 0xFF if marks_all_rows else 0, ceil_div(segment.row_count, _WORD_ROWS) * sizeof(uint32_t))
    if marks_all_rows:
        return
    for j in range(workspace.terms.sparse_count):
        for i in range(workspace.terms.sparse_terms[j].start, workspace.terms.sparse_terms[j].stop):
            row = _get_posting_row(segment.postings + i)
            words[row // _WORD_ROWS] |= 1U << (row % _WORD_ROWS)


cdef uint32_t _refine_tied_rows(QueryState* state, Py_ssize_t first_position, uint32_t mask) noexcept nogil:
    """Return the bits of `mask` whose rows are at the radius. Bit i is the row at `first_position + i`."""
    cdef int32_t positions[_WORD_ROWS]
    cdef double distances[_WORD_ROWS]
    cdef Py_ssize_t i, count = 0
    cdef uint32_t tied_mask = 0
    if state.context.has_conditions:
        mask = select_allowed_lanes(state, first_position, mask)
    while mask:
        positions[count] = first_position + find_lowest_bit(mask)
        count += 1
        mask &= mask - 1
    _compute_sparse_distances(state, positions, count, distances)
    state.context.refined_count += count
    for i in range(count):
        if distances[i] == state.collector.worst_neighbor.distance:
            tied_mask |= 1U << (positions[i] - first_position)
    return tied_mask


cdef inline uint32_t _select_scored_rows(
    const QueryState* state, const _Segment* segment, const _SparseWorkspace* workspace, Py_ssize_t start_row
) noexcept nogil:
    """Return the mask of one word's rows whose lower bounds are within the threshold, and reset their scores."""
    cdef uint32_t mask = 0
    cdef Py_ssize_t row
    cdef f32v bounds
    for row from start_row <= row < start_row + _WORD_ROWS by LANES:
        bounds = _compute_score_bounds(
            f_load(workspace.scores + row), f_load(segment.norms + row), workspace.query_norm,
            workspace.metric.bound_kind,
        )
        mask |= f_le(bounds, f_broadcast(state.threshold)) << (row - start_row)
        f_store(workspace.scores + row, f_broadcast(0))
    return mask


cdef inline uint32_t _select_word_sums(
    const double* sums, double addend, double factor, double cutoff, uint32_t mask
) noexcept nogil:
    """_select_sums_within for the rows in one word's `mask`. It reads no vector without such a row."""
    cdef uint32_t selected_mask = 0
    cdef int lane
    for lane from 0 <= lane < _WORD_ROWS by LANES:
        if (mask >> lane) & _ALL_LANES:
            selected_mask |= _select_sums_within(sums + lane, addend, factor, cutoff) << lane
    return mask & selected_mask


cdef inline int64_t _select_tied_disjoint_rows(
    _DisjointRowFilter* row_filter, QueryState* state, const _Segment* segment, Py_ssize_t row, uint32_t mask,
    bint has_exact_cutoffs,
) except -1 nogil:
    """Return the bits of `mask` whose rows are at the radius, under L1 or L2. They share no term with the query."""
    cdef Py_ssize_t position = segment.start_position + row, block_offset = row % _SORTED_BLOCK_ROWS
    cdef const double* sums = row_filter.reduced_norms + position
    cdef double margin, addend = row_filter.query_reduced_norm
    if position - block_offset != row_filter.block_position:
        margin = _get_norm_sum_margin(row_filter, segment)
        mask = _select_word_sums(sums, addend, 1 - margin, row_filter.max_tied_sum, mask)
        if not mask:
            return 0
        if has_exact_cutoffs and margin == 0:
            return mask & ~_select_word_sums(sums, addend, 1, row_filter.max_closer_sum, mask)
        row_filter.near_tie_count += count_bits(mask)
        if not has_exact_cutoffs or row_filter.near_tie_count <= _MAX_REFINED_NEAR_TIES:
            return _refine_tied_rows(state, position, mask)
        _compute_block_sums(row_filter, segment, row - block_offset)
        record_work(state.context, _SORTED_BLOCK_ROWS * row_filter.query_term_count)
    sums = row_filter.sums + block_offset
    mask = _select_word_sums(sums, 0, 1, row_filter.max_tied_sum, mask)
    return mask & ~_select_word_sums(sums, 0, 1, row_filter.max_closer_sum, mask) if mask else 0


cdef Py_ssize_t _mark_tied_rows(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, uint32_t* words
) except -1 nogil:
    """Set the bits of the rows at the radius, and return their number. That of a disallowed row has any value."""
    cdef _DisjointRowFilter* row_filter = &workspace.disjoint_filter
    cdef double distance = state.collector.worst_neighbor.distance
    cdef bint is_angular = workspace.metric.bound_kind == _COSINE_BOUND, has_exact_cutoffs = False
    cdef Py_ssize_t word, row, tied_count = 0
    cdef uint32_t row_mask, shared_mask, tied_mask
    if not is_angular:
        _set_sum_cutoffs(row_filter, distance)
        # Near 0 the cutoffs are only upper bounds.
        has_exact_cutoffs = row_filter.max_closer_sum > 2 * _find_max_sum(workspace.metric, 0)
    _lookup_postings(segment[0], workspace.query, &workspace.terms)
    record_work(state.context, _accumulate_scores(segment, &workspace.query, &workspace.terms, workspace.scores))
    _mark_shared_rows(segment, workspace, words)
    for word in range(ceil_div(segment.row_count, _WORD_ROWS)):
        row = word * _WORD_ROWS
        row_mask = _make_word_mask(segment, word)
        shared_mask = words[word] & row_mask
        tied_mask = row_mask ^ shared_mask
        if not is_angular:
            tied_mask = _select_tied_disjoint_rows(row_filter, state, segment, row, tied_mask, has_exact_cutoffs)
        elif distance != 1:
            tied_mask = 0
        if shared_mask:
            shared_mask &= _select_scored_rows(state, segment, workspace, row)
            tied_mask |= _refine_tied_rows(state, segment.start_position + row, shared_mask)
        words[word] = tied_mask
        tied_count += count_bits(tied_mask)
    if workspace.terms.dense_count:  # dense terms also score the padding
        memset(workspace.scores + segment.row_count, 0, _SEGMENT_ROW_MULTIPLE * sizeof(float))
    return tied_count


cdef int _collect_marked_rows(
    Collector* collector, const RowStorage* storage, const _Segment* segment, const uint32_t* words, bint is_complement
) except -1 nogil:
    """Add the rows whose bits are set or, with `is_complement`, clear. The collector is left unsorted."""
    cdef double distance = collector.worst_neighbor.distance
    cdef Py_ssize_t word, position
    cdef uint32_t mask
    for word in range(ceil_div(segment.row_count, _WORD_ROWS)):
        mask = words[word] ^ _make_word_mask(segment, word) if is_complement else words[word]
        while mask:
            position = segment.start_position + word * _WORD_ROWS + find_lowest_bit(mask)
            mask &= mask - 1
            add_neighbor(collector, distance, storage.row_ids[position])
            if storage.duplicate_offsets != NULL:
                add_duplicates(collector, storage, position, distance)
    return 0
