# Pruning of rows that share no term with the query, under L1 and L2. Many such rows are tied, or differ by less than
# float32 resolves, so their lower bounds cannot prune them.
#
# The sum of both reduced norms gives the reduced distance up to float64 rounding. Normalized rows differ by no more
# than that, so if a query meets many such near ties, their exact sums are computed from sorted blocks.

from libc.float cimport DBL_MIN
from libc.math cimport nextafter

cdef enum:
    _EXTRA_ROUNDING_COUNT = 8  # roundings of a sum, in addition to one for each term
    _MAX_REFINED_NEAR_TIES = 64  # refining this many rows takes about as long as the exact sums of one block

cdef struct _DisjointRowFilter:
    const _SparseMetricParams* metric
    const _CsrMatrix* rows
    const int32_t* row_ids  # by storage position
    const double* reduced_norms  # likewise
    Py_ssize_t max_row_terms
    void* block_cache  # a borrowed dict of the index: each _SortedBlockOwner, by its block index
    Py_ssize_t block_count
    const _SortedBlock** blocks  # those that this filter has taken from the cache, which needs the GIL
    void* scratch  # a borrowed Scratch
    # The query:
    const _CsrMatrix* queries
    Py_ssize_t query_row, query_term_count
    double query_reduced_norm
    bint query_has_exact_sums
    _SparseVector query_summands  # set with the query's first `sums`
    Py_ssize_t near_tie_count
    # The largest reduced distances that give at most `worst_distance`, and less than it.
    double worst_distance, max_tied_sum, max_closer_sum
    # The output of _compute_disjoint_sums for the block from `block_position`, which is -1 if there is none.
    double* sums
    Py_ssize_t block_position


cdef inline void _set_disjoint_query(
    _DisjointRowFilter* row_filter, const _CsrMatrix* queries, Py_ssize_t query_row,
    const _SparseVector* embedded_query, double reduced_norm,
) noexcept nogil:
    row_filter.queries = queries
    row_filter.query_row = query_row
    row_filter.query_term_count = embedded_query.term_count
    row_filter.query_reduced_norm = reduced_norm
    row_filter.query_has_exact_sums = _has_exact_sums(row_filter.metric, embedded_query, reduced_norm)
    row_filter.near_tie_count = 0
    row_filter.block_position = -1


cdef inline double _convert_sum_to_distance(const _SparseMetricParams* metric, double reduced_distance) noexcept nogil:
    return sqrt(reduced_distance) if metric.kind == EUCLIDEAN else reduced_distance / metric.divisor


cdef double _find_max_sum(const _SparseMetricParams* metric, double distance) noexcept nogil:
    """Return a reduced distance above which every distance exceeds `distance`; except near 0, the smallest one."""
    # Below this, underflow can exceed a relative margin, and the Euclidean distance rescales its summands.
    cdef double min_sum = metric.typical_value * 1e-20 if metric.bound_kind == _L1_BOUND else MIN_SAFE_SUM
    cdef double max_distance = max(distance, DBL_MIN)
    cdef double max_sum = max_distance * (max_distance if metric.kind == EUCLIDEAN else metric.divisor)
    max_sum *= 1 + 2.0 ** -50
    while max_sum > min_sum and _convert_sum_to_distance(metric, max_sum) > max_distance:
        max_sum = nextafter(max_sum, 0)
    return max(max_sum, min_sum)


cdef inline void _set_sum_cutoffs(_DisjointRowFilter* row_filter, double distance) noexcept nogil:
    if distance != row_filter.worst_distance:
        row_filter.worst_distance = distance
        row_filter.max_tied_sum = _find_max_sum(row_filter.metric, distance)
        row_filter.max_closer_sum = _find_max_sum(row_filter.metric, nextafter(distance, 0))


cdef inline double _get_norm_sum_margin(const _DisjointRowFilter* row_filter, const _Segment* segment) noexcept nogil:
    """Return a bound on the relative difference between a reduced distance and the sum of both reduced norms."""
    # Refinement adds the summands of both norms in another order, unless the query has none. For small integers the
    # order does not matter.
    if not row_filter.query_term_count or (row_filter.query_has_exact_sums and segment.has_exact_sums):
        return 0
    return (row_filter.max_row_terms + row_filter.query_term_count + 2 * _EXTRA_ROUNDING_COUNT) * 2.0 ** -51


cdef inline double _get_sum_cutoff(
    _DisjointRowFilter* row_filter, Neighbor worst_neighbor, Py_ssize_t position
) noexcept nogil:
    """Return the largest reduced distance at which a row from `position` on can rank before `worst_neighbor`."""
    cdef double distance = worst_neighbor.distance
    _set_sum_cutoffs(row_filter, distance)
    # Row ids increase with the storage position, so the first row decides for all.
    if is_ordered_before(worst_neighbor, Neighbor(distance, row_filter.row_ids[position])):
        return row_filter.max_closer_sum
    return row_filter.max_tied_sum


cdef inline uint32_t _select_sums_within(
    const double* sums, double addend, double factor, double cutoff
) noexcept nogil:
    """Return the mask of the LANES `sums` for which (sum + addend) * factor is at most `cutoff`."""
    cdef uint32_t mask = 0
    cdef f64v values
    cdef int lane
    for lane from 0 <= lane < LANES by D_LANES:
        values = d_mul(d_add(d_load(sums + lane), d_broadcast(addend)), d_broadcast(factor))
        mask |= d_le(values, d_broadcast(cutoff)) << lane
    return mask


cdef const _SortedBlock* _get_sorted_block(
    const _DisjointRowFilter* row_filter, Py_ssize_t block_index, Py_ssize_t position, Py_ssize_t row_count
) except NULL with gil:
    """Return the block from the cache, or build it. If two threads build the same block, both use the first."""
    cdef dict cache = <dict>row_filter.block_cache
    cdef _SortedBlockOwner owner = cache.get(block_index)
    if owner is None:
        owner = _build_sorted_block(row_filter.metric, row_filter.rows, row_filter.row_ids + position, row_count)
        owner = cache.setdefault(block_index, owner)
    return &owner.block


cdef int _compute_block_sums(
    _DisjointRowFilter* row_filter, const _Segment* segment, Py_ssize_t start_row
) except -1 nogil:
    cdef Py_ssize_t position = segment.start_position + start_row
    cdef Py_ssize_t row_count = min(segment.row_count - start_row, <Py_ssize_t>_SORTED_BLOCK_ROWS)
    cdef Py_ssize_t block_index = segment.first_block_index + start_row // _SORTED_BLOCK_ROWS
    cdef Py_ssize_t sum_bytes = PARTIAL_SUM_COUNT * _SORTED_BLOCK_ROWS * sizeof(double)
    cdef Py_ssize_t pointer_bytes = row_filter.block_count * sizeof(_SortedBlock*)
    if row_filter.sums == NULL:
        row_filter.sums = <double*>(<Scratch>row_filter.scratch).allocate(sum_bytes)
        row_filter.blocks = <const _SortedBlock**>(<Scratch>row_filter.scratch).allocate_zeros(pointer_bytes)
    if row_filter.block_position < 0:
        _read_summands(row_filter.metric, row_filter.queries, row_filter.query_row, &row_filter.query_summands)
    if row_filter.blocks[block_index] == NULL:
        row_filter.blocks[block_index] = _get_sorted_block(row_filter, block_index, position, row_count)
    _compute_disjoint_sums(row_filter.blocks[block_index], &row_filter.query_summands, row_filter.sums)
    row_filter.block_position = position
    return 0


cdef inline int _select_disjoint_rows(
    _DisjointRowFilter* row_filter, const QueryState* state, const _Segment* segment, Py_ssize_t row, uint32_t mask
) except -1 nogil:
    """Return the bits of `mask` whose rows may rank before the worst neighbor. Bit i is the segment's `row` + i.

    The rows in `mask` must have scores of at most 0.
    """
    cdef Py_ssize_t position = segment.start_position + row, block_offset = row % _SORTED_BLOCK_ROWS
    cdef double cutoff = _get_sum_cutoff(row_filter, state.collector.worst_neighbor, position)
    cdef const double* norms = row_filter.reduced_norms + position
    cdef double margin, query_norm = row_filter.query_reduced_norm
    cdef uint32_t near_tie_mask
    if position - block_offset != row_filter.block_position:
        margin = _get_norm_sum_margin(row_filter, segment)
        mask &= _select_sums_within(norms, query_norm, 1 - margin, cutoff)
        near_tie_mask = mask & ~_select_sums_within(norms, query_norm, 1 + margin, cutoff)
        row_filter.near_tie_count += count_bits(near_tie_mask)
        if not near_tie_mask or row_filter.near_tie_count <= _MAX_REFINED_NEAR_TIES:
            return mask
        _compute_block_sums(row_filter, segment, row - block_offset)
        record_work(state.context, _SORTED_BLOCK_ROWS * row_filter.query_term_count)
    return mask & _select_sums_within(row_filter.sums + block_offset, 0, 1, cutoff)


cdef inline bint _are_sums_above_cutoff(
    _DisjointRowFilter* row_filter, const QueryState* state, const _Segment* segment, Py_ssize_t row,
    Py_ssize_t row_count,
) noexcept nogil:
    """Return whether exact sums are known for the segment's `row_count` rows from `row`, and prune them all."""
    cdef Py_ssize_t i, position = segment.start_position + row, block_offset = row % _SORTED_BLOCK_ROWS
    if position - block_offset != row_filter.block_position:
        return False
    cdef const double* sums = row_filter.sums + block_offset
    cdef f64v min_sums = d_load(sums)
    for i from D_LANES <= i < row_count by D_LANES:
        min_sums = d_min(min_sums, d_load(sums + i))
    return not d_le(min_sums, d_broadcast(_get_sum_cutoff(row_filter, state.collector.worst_neighbor, position)))
