# Exact reduced distances from one query to a block of rows that share no term with it.
#
# Each summand of such a distance comes from the row alone or from the query alone, but the rounding depends on how they
# interleave. A sorted block lists the summands of all its rows by partial sum, and then by column. One pass over that
# list, which adds each of the query's summands to all rows on reaching its column, follows the order of summation.

from libc.stdint cimport UINT64_MAX

cdef enum:
    _SORTED_BLOCK_ROWS = 2048  # the partial sums stay in the L2 cache
    _ENTRY_GROUP_SIZE = 8  # entries that are added after one comparison of keys
    _PARTIAL_SUM_KEY_SHIFT = 60  # a column below 2**63, divided by PARTIAL_SUM_COUNT, fits below this bit

cdef struct _SortedBlock:
    # One entry for each stored value, in ascending order of _get_summation_key. A group of maximal keys follows.
    const uint64_t* keys
    const double* summands
    const uint16_t* rows
    Py_ssize_t first_entries[PARTIAL_SUM_COUNT]  # of each partial sum
    Py_ssize_t padded_row_count
    const double* partial_sums  # of the rows alone; the shape is (PARTIAL_SUM_COUNT, padded_row_count)


cdef inline uint64_t _get_first_key(Py_ssize_t partial_index) noexcept nogil:
    return <uint64_t>partial_index << _PARTIAL_SUM_KEY_SHIFT


cdef inline uint64_t _get_summation_key(int64_t column) noexcept nogil:
    return _get_first_key(column % PARTIAL_SUM_COUNT) | (column // PARTIAL_SUM_COUNT)


cdef void _read_summands(
    const _SparseMetricParams* metric, const _CsrMatrix* rows, Py_ssize_t row, _SparseVector* vector
) noexcept nogil:
    """Read what each value of the row adds to its L1 or squared L2 distance from a vector without that column."""
    cdef Py_ssize_t j
    cdef double value
    _read_csr_row(rows, row, vector)
    _scale_sparse_vector(metric, vector)
    for j in range(vector.term_count):
        value = vector.values[j]
        vector.values[j] = fabs(value) if metric.bound_kind == _L1_BOUND else value * value


cdef inline Py_ssize_t _add_entries(
    const _SortedBlock* block, Py_ssize_t entry, uint64_t key, double* sums
) noexcept nogil:
    """Add the entries from `entry` on whose keys are below `key`, and return the first other one."""
    cdef const uint64_t* keys = block.keys
    cdef const double* summands = block.summands
    cdef const uint16_t* rows = block.rows
    cdef Py_ssize_t i
    while keys[entry + _ENTRY_GROUP_SIZE - 1] < key:
        for i in range(_ENTRY_GROUP_SIZE):
            sums[rows[entry + i]] += summands[entry + i]
        entry += _ENTRY_GROUP_SIZE
    while keys[entry] < key:
        sums[rows[entry]] += summands[entry]
        entry += 1
    return entry


cdef const double* _compute_partial_sums(
    const _SortedBlock* block, const _SparseVector* query_summands, Py_ssize_t partial_index, double* sums
) noexcept nogil:
    """Return one partial sum of every row: in `sums`, or the stored one if the query adds nothing to it."""
    cdef Py_ssize_t j, row, offset, row_count = block.padded_row_count
    cdef Py_ssize_t entry = block.first_entries[partial_index]
    cdef bint has_query_term = False
    cdef uint64_t key
    cdef f64v summand
    for j in range(query_summands.term_count):
        if query_summands.columns[j] % PARTIAL_SUM_COUNT != partial_index:
            continue
        if not has_query_term:
            memset(sums, 0, row_count * sizeof(double))
            has_query_term = True
        key = _get_summation_key(query_summands.columns[j])
        entry = _add_entries(block, entry, key, sums)
        while block.keys[entry] == key:
            sums[block.rows[entry]] = -INFINITY
            entry += 1
        summand = d_broadcast(query_summands.values[j])
        for row from 0 <= row < row_count by MAX_LANES:
            for offset from 0 <= offset < MAX_LANES by D_LANES:
                d_store(sums + row + offset, d_add(d_load(sums + row + offset), summand))
    if not has_query_term:
        return block.partial_sums + partial_index * row_count
    _add_entries(block, entry, _get_first_key(partial_index + 1), sums)
    return sums


cdef inline f64v _add_four_pairwise(const double** partial_sums, Py_ssize_t row) noexcept nogil:
    cdef f64v first_pair = d_add(d_load(partial_sums[0] + row), d_load(partial_sums[1] + row))
    cdef f64v second_pair = d_add(d_load(partial_sums[2] + row), d_load(partial_sums[3] + row))
    return d_add(first_pair, second_pair)


cdef void _compute_disjoint_sums(
    const _SortedBlock* block, const _SparseVector* query_summands, double* sums
) noexcept nogil:
    """Write each row's reduced distance to `sums`, or -infinity if the row shares a column with the query.

    `sums` must have space for PARTIAL_SUM_COUNT * _SORTED_BLOCK_ROWS values.
    """
    cdef const double* partial_sums[PARTIAL_SUM_COUNT]
    cdef Py_ssize_t i, row, row_count = block.padded_row_count
    for i in range(PARTIAL_SUM_COUNT):
        partial_sums[i] = _compute_partial_sums(block, query_summands, i, sums + i * row_count)
    for row from 0 <= row < row_count by D_LANES:
        d_store(sums + row, d_add(_add_four_pairwise(partial_sums, row), _add_four_pairwise(partial_sums + 4, row)))


cdef tuple _read_block_entries(
    const _SparseMetricParams* metric, const _CsrMatrix* rows, const int32_t* row_ids, Py_ssize_t row_count
):
    """Return the arrays of keys, summands and rows, in row order."""
    cdef Py_ssize_t j, row, entry = 0, entry_count = 0, max_row_terms = 0
    for row in range(row_count):
        entry_count += _get_term_count(rows, row_ids[row])
        max_row_terms = max(max_row_terms, _get_term_count(rows, row_ids[row]))
    arrays = np.empty(entry_count, np.uint64), np.empty(entry_count, np.float64), np.empty(entry_count, np.uint16)
    cdef uint64_t* keys = <uint64_t*>get_writable_pointer(arrays[0])
    cdef double* summands = <double*>get_writable_pointer(arrays[1])
    cdef uint16_t* entry_rows = <uint16_t*>get_writable_pointer(arrays[2])
    cdef Scratch scratch = Scratch()
    cdef _SparseVector vector = _create_sparse_vector(max_row_terms, scratch)
    with nogil:
        for row in range(row_count):
            _read_summands(metric, rows, row_ids[row], &vector)
            for j in range(vector.term_count):
                keys[entry] = _get_summation_key(vector.columns[j])
                summands[entry] = vector.values[j]
                entry_rows[entry] = row
                entry += 1
    return arrays


@cython.final
cdef class _SortedBlockOwner:
    cdef _SortedBlock block
    cdef tuple keepalive


cdef _SortedBlockOwner _build_sorted_block(
    const _SparseMetricParams* metric, const _CsrMatrix* rows, const int32_t* row_ids, Py_ssize_t row_count
):
    keys, summands, entry_rows = _read_block_entries(metric, rows, row_ids, row_count)
    order = np.argsort(keys)
    keys = np.append(keys[order], np.full(_ENTRY_GROUP_SIZE, UINT64_MAX, np.uint64))
    summands = summands[order]
    entry_rows = entry_rows[order]
    cdef Py_ssize_t i, entry = 0, padded_row_count = _pad_row_count(row_count)
    partial_sums = np.zeros((PARTIAL_SUM_COUNT, padded_row_count))
    cdef double* sums = <double*>get_writable_pointer(partial_sums)
    cdef _SortedBlockOwner owner = _SortedBlockOwner()
    cdef _SortedBlock* block = &owner.block
    owner.keepalive = keys, summands, entry_rows, partial_sums
    block.keys = <const uint64_t*>get_readonly_pointer(keys)
    block.summands = <const double*>get_readonly_pointer(summands)
    block.rows = <const uint16_t*>get_readonly_pointer(entry_rows)
    block.padded_row_count = padded_row_count
    block.partial_sums = sums
    with nogil:
        for i in range(PARTIAL_SUM_COUNT):
            block.first_entries[i] = entry
            entry = _add_entries(block, entry, _get_first_key(i + 1), sums + i * padded_row_count)
    return owner
