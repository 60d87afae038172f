# The sparse filter: from the scores of one segment to lower bounds and candidates.

cdef enum:
    _MIN_OVERSAMPLING = 8
    _MAX_OVERSAMPLING = 512
    _SAMPLED_BOUNDS_PER_CANDIDATE = 4
    _ROWS_PER_VISITED_POSTING = 16  # visiting the row of one posting takes about as long as a scan of this many

cdef extern from *:
    enum:
        _SKIP_BLOCK_ROWS "(4 * LANES)"  # rows that one comparison can skip
        _ALL_LANES "((1 << LANES) - 1)"

cdef double _OVERSAMPLING_DECAY = 0.992
cdef float _SPARSE_ROUND_DOWN_FACTOR = 1 - 2.0 ** -20  # for the rounding of a bound, which is relative to the norms

cdef struct _SparseWorkspace:
    const _SparseMetricParams* metric
    const _Segment* segments
    Py_ssize_t segment_count
    RowStripe stripe  # the segments to search
    double oversampling  # candidates beyond k in a speculative pass; it doubles after a failure and then decays
    Py_ssize_t base_capacity  # the candidate capacity without _get_oversampling_capacity
    _SparseVector query_vector
    float* query_weights
    _SparseQueryEmbedding query
    float query_norm  # of the embedding
    double query_reduced_norm
    bint query_has_negative_weights
    _DisjointRowFilter disjoint_filter
    _QueryTerms terms, next_terms  # in the current segment, and in the next
    _PostingRange deferred_term  # of the current segment; see _filter_deferred_term
    float* scores  # of one segment; the filter resets them to 0
    float* sampled_bounds


cdef void _set_filter_query(
    _SparseWorkspace* workspace, const _CsrMatrix* queries, Py_ssize_t query_row
) noexcept nogil:
    cdef const _SparseMetricParams* metric = workspace.metric
    cdef _SparseVector* vector = &workspace.query_vector
    cdef Py_ssize_t j
    _read_csr_row(queries, query_row, vector)
    workspace.query_norm = _embed_sparse_vector(metric, vector, workspace.query_weights, &workspace.query_reduced_norm)
    _set_disjoint_query(&workspace.disjoint_filter, queries, query_row, vector, workspace.query_reduced_norm)
    if metric.bound_kind == _COSINE_BOUND:
        # The norm is 1, except for an empty Jaccard query: it is at distance 0 from an empty row, so its bounds are 0.
        workspace.query_norm = metric.kind == COSINE or workspace.query_norm > 0
    workspace.query_has_negative_weights = False
    for j in range(vector.term_count):
        workspace.query_has_negative_weights |= workspace.query_weights[j] < 0
    workspace.query.columns = vector.columns
    workspace.query.weights = workspace.query_weights
    workspace.query.term_count = vector.term_count
    workspace.query.relative_error = min((vector.term_count + _EXTRA_ROUNDING_COUNT) * 2.0 ** -23, 1.0)
    workspace.query.uses_minimum = metric.bound_kind == _L1_BOUND
    _prefetch_term_offsets(workspace.segments + workspace.stripe.index, &workspace.query)


cdef inline f32v _compute_score_bounds(
    f32v scores, f32v norms, float query_norm, _SparseBoundKind bound_kind
) noexcept nogil:
    """Return the lower bounds of LANES rows, by the identities of _SparseBoundKind."""
    cdef f32v round_down_factor = f_broadcast(_SPARSE_ROUND_DOWN_FACTOR)
    cdef f32v norm_sum, norm_factor
    if bound_kind == _COSINE_BOUND:
        return f_sub(f_broadcast(query_norm * _SPARSE_ROUND_DOWN_FACTOR), scores)
    if bound_kind == _L1_BOUND:
        norm_sum = f_fma(norms, round_down_factor, f_broadcast(query_norm * _SPARSE_ROUND_DOWN_FACTOR))
        return f_fma(scores, f_broadcast(-2), norm_sum)
    norm_factor = f_fma(scores, f_broadcast(-2 * query_norm), f_mul(norms, round_down_factor))
    return f_fma(norms, norm_factor, f_broadcast(query_norm * query_norm * _SPARSE_ROUND_DOWN_FACTOR))


cdef inline f32v _compute_block_min_bounds(
    const float* scores, const float* norms, float query_norm, _SparseBoundKind bound_kind
) noexcept nogil:
    """Return each lane's smallest lower bound in one skip block."""
    cdef f32v max_score = f_load(scores)
    cdef f32v bound, min_bound = _compute_score_bounds(max_score, f_load(norms), query_norm, bound_kind)
    cdef Py_ssize_t v
    for v in range(1, _SKIP_BLOCK_ROWS // LANES):
        bound = _compute_score_bounds(f_load(scores + v * LANES), f_load(norms + v * LANES), query_norm, bound_kind)
        min_bound = f_min(min_bound, bound)
        max_score = f_max(max_score, f_load(scores + v * LANES))
    if bound_kind == _COSINE_BOUND:  # equal to min_bound, with fewer instructions
        return f_sub(f_broadcast(query_norm * _SPARSE_ROUND_DOWN_FACTOR), max_score)
    return min_bound


cdef inline Py_ssize_t _get_oversampling_capacity(Py_ssize_t oversampling) noexcept nogil:
    return 2 * oversampling + MAX_LANES


cdef inline Py_ssize_t _get_speculative_count(
    const QueryState* state, const _SparseWorkspace* workspace
) noexcept nogil:
    """Return the number of candidates that a speculative pass keeps."""
    cdef Py_ssize_t k = state.context.effective_k
    return k + k // 4 + <Py_ssize_t>workspace.oversampling


cdef inline float _select_speculative_cutoff(float* bounds, Py_ssize_t count, Py_ssize_t min_count) noexcept nogil:
    """Return a cutoff that keeps `min_count` of the bounds and, except for ties, at most a quarter more."""
    f_store(bounds + count, f_broadcast(INFINITY))
    return select_cutoff(bounds, count, min_count, min_count + min_count // 4)


cdef void _truncate_candidates(QueryState* state, Py_ssize_t min_count) noexcept nogil:
    """Keep about `min_count` of the smallest bounds. Every discarded row remains above `state.threshold`."""
    cdef float cutoff = _select_speculative_cutoff(state.lower_bounds, state.candidate_count, min_count)
    state.threshold = min(state.threshold, cutoff)
    prune_candidates(state)
    if 8 * state.candidate_count > 7 * state.context.candidate_capacity:
        # A tie at the cutoff nearly fills the buffer. Discard all of it, with the next smaller float as the threshold.
        state.threshold = bits_to_float(float_to_bits(state.threshold) - 1) if state.threshold > 0 else -INFINITY
        prune_candidates(state)


cdef inline void _estimate_speculative_threshold(
    QueryState* state, const _Segment* segment, const _SparseWorkspace* workspace, _SparseBoundKind bound_kind
) noexcept nogil:
    """Set a first threshold from the minima of disjoint groups of rows, so that most rows are never appended."""
    cdef Py_ssize_t i, row, speculative_count = _get_speculative_count(state, workspace)
    cdef Py_ssize_t sample_size = round_up_to_lanes(_SAMPLED_BOUNDS_PER_CANDIDATE * speculative_count)
    cdef Py_ssize_t vector_count = sample_size // LANES
    cdef Py_ssize_t rows_per_vector = segment.row_count // (vector_count * _SKIP_BLOCK_ROWS) * _SKIP_BLOCK_ROWS
    cdef const float* scores = workspace.scores
    cdef f32v bound, min_bound
    if not rows_per_vector:
        return
    for i in range(vector_count):
        min_bound = f_broadcast(INFINITY)
        for row from i * rows_per_vector <= row < (i + 1) * rows_per_vector by _SKIP_BLOCK_ROWS:
            bound = _compute_block_min_bounds(scores + row, segment.norms + row, workspace.query_norm, bound_kind)
            min_bound = f_min(min_bound, bound)
        f_store(workspace.sampled_bounds + i * LANES, f_max(min_bound, f_broadcast(0)))
    state.threshold = _select_speculative_cutoff(workspace.sampled_bounds, sample_size, speculative_count)


cdef inline void _update_jaccard_threshold(QueryState* state, const _SparseMetricParams* metric) noexcept nogil:
    # For set sizes, |x| + |q| >= 2 sqrt(|x| |q|). So at Jaccard distance d, 1 - cosine is at most d / (2 - d).
    cdef double distance = state.collector.worst_neighbor.distance
    if metric.kind == JACCARD and distance < 1:
        tighten_threshold(state, distance / (2 - distance) * state.context.relative_tolerance_factor)


cdef inline bint _prunes_orthogonal_rows(
    const QueryState* state, const _SparseWorkspace* workspace, Py_ssize_t position
) noexcept nogil:
    """Under the cosine bound: return whether the rows from `position` on whose score is 0 rank after the worst one."""
    # Row ids increase with the storage position, so the first row decides for all.
    cdef Neighbor first_row = Neighbor(1, state.context.storage.row_ids[position])
    return workspace.query_norm != 0 and is_ordered_before(state.collector.worst_neighbor, first_row)


cdef inline int _prune_disjoint_rows(
    const QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, Py_ssize_t row, uint32_t mask,
    _SparseBoundKind bound_kind,
) except -1 nogil:
    """Return `mask` without the rows that share no term with the query and rank after the worst neighbor."""
    cdef f32v scores = f_load(workspace.scores + row)
    cdef float negligible_cosine = 1e-18  # up to this, 1 - cosine is at least 1 in float64
    if bound_kind == _COSINE_BOUND:
        if _prunes_orthogonal_rows(state, workspace, segment.start_position + row):
            return mask & ~f_le(scores, f_broadcast(negligible_cosine))
        return mask
    cdef uint32_t disjoint_mask = mask & f_le(scores, f_broadcast(0))
    if not disjoint_mask:
        return mask
    mask ^= disjoint_mask
    return mask | _select_disjoint_rows(&workspace.disjoint_filter, state, segment, row, disjoint_mask)


cdef inline int _append_scored_rows(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, Py_ssize_t row, uint32_t mask,
    _SparseBoundKind bound_kind, bint is_speculative,
) except -1 nogil:
    """Append the rows in `mask` whose lower bounds are within the threshold. Bit i is the segment's `row` + i."""
    cdef f32v scores = f_load(workspace.scores + row)
    cdef Py_ssize_t position = segment.start_position + row
    cdef f32v bounds = _compute_score_bounds(scores, f_load(segment.norms + row), workspace.query_norm, bound_kind)
    mask &= f_le(bounds, f_broadcast(state.threshold)) & make_prefix_mask(max(segment.row_count - row, 0))
    if not is_speculative and mask:
        mask = _prune_disjoint_rows(state, segment, workspace, row, mask, bound_kind)
    if not is_speculative and not mask:
        return 0
    if state.context.has_conditions and mask:
        mask = select_allowed_lanes(state, position, mask)
    append_candidates(state, bounds, position, mask)
    if state.candidate_count < state.context.candidate_capacity:
        return 0
    if is_speculative:
        _truncate_candidates(state, _get_speculative_count(state, workspace))
    else:
        refine_best_candidates(state)
        _update_jaccard_threshold(state, workspace.metric)
    return 0


cdef inline int _filter_all_rows(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, _SparseBoundKind bound_kind,
    bint is_speculative,
) except -1 nogil:
    cdef float* scores = workspace.scores
    cdef const float* norms = segment.norms
    cdef float query_norm = workspace.query_norm
    cdef Py_ssize_t offset, row, row_count = segment.row_count
    cdef f32v bounds, threshold = f_broadcast(state.threshold)
    cdef bint has_survivor
    for row from 0 <= row < row_count by _SKIP_BLOCK_ROWS:
        bounds = _compute_block_min_bounds(scores + row, norms + row, query_norm, bound_kind)
        has_survivor = f_le(bounds, threshold) != 0
        if has_survivor and not is_speculative:
            has_survivor = not _are_sums_above_cutoff(&workspace.disjoint_filter, state, segment, row, _SKIP_BLOCK_ROWS)
        if has_survivor:
            for offset from 0 <= offset < _SKIP_BLOCK_ROWS by LANES:
                _append_scored_rows(state, segment, workspace, row + offset, _ALL_LANES, bound_kind, is_speculative)
            threshold = f_broadcast(state.threshold)
        for offset from 0 <= offset < _SKIP_BLOCK_ROWS by LANES:
            f_store(scores + row + offset, f_broadcast(0))
    if workspace.terms.dense_count:  # dense terms also score the padding
        memset(scores + row_count, 0, _SEGMENT_ROW_MULTIPLE * sizeof(float))
    return 0


cdef inline int _filter_posting_rows(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, _SparseBoundKind bound_kind,
    bint is_speculative,
) except -1 nogil:
    """Visit only the vectors of rows that have a posting. Every row whose score is 0 must be prunable.

    No row is appended twice, because the first visit resets its score.
    """
    cdef float* scores = workspace.scores
    cdef const float* norms = segment.norms
    cdef const uint32_t* postings = segment.postings
    cdef float query_norm = workspace.query_norm
    cdef f32v bounds, threshold = f_broadcast(state.threshold)
    cdef _PostingRange term
    cdef Py_ssize_t i, j, row
    for j in range(workspace.terms.sparse_count):
        term = workspace.terms.sparse_terms[j]
        for i in range(term.start, term.stop):
            row = _get_posting_row(postings + i) & -LANES
            bounds = _compute_score_bounds(f_load(scores + row), f_load(norms + row), query_norm, bound_kind)
            if f_le(bounds, threshold):
                _append_scored_rows(state, segment, workspace, row, _ALL_LANES, bound_kind, is_speculative)
                threshold = f_broadcast(state.threshold)
            f_store(scores + row, f_broadcast(0))
    return 0


cdef inline int _filter_deferred_term(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, _SparseBoundKind bound_kind,
    bint is_speculative,
) except -1 nogil:
    """Append the surviving rows of the one term that the scores omit. The threshold must prune every score of 0.

    This term completes the score of each of its rows, so the sum is tested at once, and need not be stored and reset.
    A row that fails keeps a smaller score, with which it fails again.
    """
    cdef float* scores = workspace.scores
    cdef const float* norms = segment.norms
    cdef const uint32_t* postings = segment.postings
    cdef float score, query_norm = workspace.query_norm, relative_error = workspace.query.relative_error
    cdef f32v bounds, threshold = f_broadcast(state.threshold)
    cdef _PostingRange term = workspace.deferred_term
    cdef Py_ssize_t i, row
    for i in range(term.start, term.stop):
        row = _get_posting_row(postings + i)
        score = _compute_contribution(postings + i, term.weight, relative_error, bound_kind == _L1_BOUND, False)
        score += scores[row]
        bounds = _compute_score_bounds(f_broadcast(score), f_broadcast(norms[row]), query_norm, bound_kind)
        if f_le(bounds, threshold):
            scores[row] = score
            _append_scored_rows(state, segment, workspace, row, 1, bound_kind, is_speculative)
            scores[row] = 0
            threshold = f_broadcast(state.threshold)
    return 0


cdef inline bint _can_skip_unscored_rows(
    const QueryState* state, const _Segment* segment, const _SparseWorkspace* workspace
) noexcept nogil:
    """Return whether the rows without a posting score 0 and are pruned. At that score, a bound grows with the norm."""
    cdef f32v min_bound = _compute_score_bounds(
        f_broadcast(0), f_broadcast(segment.min_norm), workspace.query_norm, workspace.metric.bound_kind
    )
    return not workspace.terms.dense_count and not f_le(min_bound, f_broadcast(state.threshold))


cdef inline void _defer_longest_term(
    const QueryState* state, const _Segment* segment, _SparseWorkspace* workspace
) noexcept nogil:
    """Move the longest posting list from `terms` to `deferred_term`, or make that empty if no list may be deferred."""
    workspace.deferred_term = _PostingRange(0, 0, 0)
    if segment.has_negative_weights or workspace.query_has_negative_weights:
        return
    if workspace.terms.sparse_count and _can_skip_unscored_rows(state, segment, workspace):
        workspace.deferred_term = _pop_longest_term(&workspace.terms)
        _prefetch_postings(segment, workspace.deferred_term)


cdef inline int _filter_segment(
    QueryState* state, const _Segment* segment, _SparseWorkspace* workspace, _SparseBoundKind bound_kind,
    bint is_speculative,
) except -1 nogil:
    """Append the rows of a scored segment whose lower bounds are within the threshold, and reset the scores."""
    cdef bint has_few_postings = workspace.terms.posting_count * _ROWS_PER_VISITED_POSTING < segment.row_count
    if is_speculative and state.threshold == FLOAT_MAX and not state.context.has_conditions:
        _estimate_speculative_threshold(state, segment, workspace, bound_kind)
    _filter_deferred_term(state, segment, workspace, bound_kind, is_speculative)
    cdef bint can_skip_rows = _can_skip_unscored_rows(state, segment, workspace)
    if not is_speculative and bound_kind == _COSINE_BOUND and not workspace.terms.dense_count:
        can_skip_rows |= _prunes_orthogonal_rows(state, workspace, segment.start_position)
    if has_few_postings and can_skip_rows:
        return _filter_posting_rows(state, segment, workspace, bound_kind, is_speculative)
    return _filter_all_rows(state, segment, workspace, bound_kind, is_speculative)
