# Exact distances between sparse rows. They add the same summands in the same order as the dense distance functions,
# omitting only zeros, so the results are bit-identical.

cdef enum:
    _QUERY_BUCKET_COUNT = 1 << 12
    _CSR_PREFETCH_DISTANCE = 4  # rows

cdef struct _SparseDistanceComputer:
    const _SparseMetricParams* metric
    const _CsrMatrix* rows
    const double* reduced_norms  # by storage position
    _SparseVector query, row
    _SparseVector summands  # the absolute differences of `query` and `row`
    # For angular metrics: the query's squared norm, and a chained hash table of its terms, keyed by the low bits of
    # the column. A link is a term's index plus 1, and 0 ends a chain.
    double query_squared_norm
    int32_t* bucket_heads
    int32_t* next_links


cdef _SparseDistanceComputer _create_sparse_distance_computer(
    const _SparseMetricParams* metric, const _CsrMatrix* rows, const double* reduced_norms, Py_ssize_t max_row_terms,
    Py_ssize_t max_query_terms, Scratch scratch,
) except *:
    cdef _SparseDistanceComputer computer
    computer.metric = metric
    computer.rows = rows
    computer.reduced_norms = reduced_norms
    computer.query = _create_sparse_vector(max_query_terms, scratch)
    computer.row = _create_sparse_vector(max_row_terms, scratch)
    computer.summands = _create_sparse_vector(max_query_terms + max_row_terms, scratch)
    computer.bucket_heads = <int32_t*>scratch.allocate_zeros(_QUERY_BUCKET_COUNT * sizeof(int32_t))
    computer.next_links = <int32_t*>scratch.allocate(max_query_terms * sizeof(int32_t))
    return computer


cdef inline Py_ssize_t _get_query_bucket(int64_t column) noexcept nogil:
    return column & (_QUERY_BUCKET_COUNT - 1)


cdef inline bint _is_safe_squared_norm(double squared_norm) noexcept nogil:
    return MIN_SAFE_SQUARED_NORM <= squared_norm <= MAX_SAFE_SQUARED_NORM


cdef inline double _prepare_sparse_angular_vector(
    const _SparseMetricParams* metric, _SparseVector* vector, double squared_norm
) noexcept nogil:
    """The sparse prepare_angular_vector. `squared_norm` is that of the scaled vector; return it after any rescaling."""
    _scale_sparse_vector(metric, vector)
    if _is_safe_squared_norm(squared_norm):
        return squared_norm
    rescale_by_power_of_two(vector.values, vector.term_count)
    return _sum_in_dense_order(SQUARE, vector)


cdef void _set_distance_query(
    _SparseDistanceComputer* computer, const _CsrMatrix* queries, Py_ssize_t query_row, double reduced_norm
) noexcept nogil:
    cdef _SparseVector* query = &computer.query
    cdef Py_ssize_t j, bucket
    for j in range(query.term_count):  # remove the previous query
        computer.bucket_heads[_get_query_bucket(query.columns[j])] = 0
    _read_csr_row(queries, query_row, query)
    if computer.metric.bound_kind == _COSINE_BOUND:
        computer.query_squared_norm = _prepare_sparse_angular_vector(computer.metric, query, reduced_norm)
        for j in range(query.term_count):
            bucket = _get_query_bucket(query.columns[j])
            computer.next_links[j] = computer.bucket_heads[bucket]
            computer.bucket_heads[bucket] = j + 1


cdef inline void _read_matching_terms(_SparseDistanceComputer* computer, Py_ssize_t row_id) noexcept nogil:
    """Read only those of the row's terms whose bucket is not empty. A branch-free loop selects them."""
    cdef _CsrMatrix rows = computer.rows[0]  # a copy, which the stores below cannot alias
    cdef const int32_t* bucket_heads = computer.bucket_heads
    cdef int64_t* columns = computer.row.columns  # at first, the offsets of the selected terms
    cdef double* values = computer.row.values
    cdef Py_ssize_t j, offset, count = 0
    for offset in range(rows.row_offsets[row_id], rows.row_offsets[row_id + 1]):
        columns[count] = offset
        count += bucket_heads[_get_query_bucket(_get_csr_column(&rows, offset))] != 0
    for j in range(count):
        values[j] = _get_csr_value(&rows, columns[j])
        columns[j] = _get_csr_column(&rows, columns[j])
    computer.row.term_count = count


cdef inline void _multiply_by_query(_SparseDistanceComputer* computer) noexcept nogil:
    """A hash join, which replaces each value of `computer.row` by its product with the query's value."""
    cdef _SparseVector row = computer.row, query = computer.query
    cdef Py_ssize_t j, link
    for j in range(row.term_count):
        link = computer.bucket_heads[_get_query_bucket(row.columns[j])]
        while link and query.columns[link - 1] != row.columns[j]:
            link = computer.next_links[link - 1]
        row.values[j] = row.values[j] * query.values[link - 1] if link else 0


cdef inline void _compute_sparse_differences(_SparseDistanceComputer* computer) noexcept nogil:
    """A branch-free merge join, which relies on the terminators of both vectors."""
    cdef _SparseVector row = computer.row, query = computer.query, differences = computer.summands
    cdef Py_ssize_t i = 0, j = 0, count = 0
    cdef int64_t is_in_row, is_in_query
    while (i < row.term_count) | (j < query.term_count):
        is_in_row = row.columns[i] <= query.columns[j]
        is_in_query = query.columns[j] <= row.columns[i]
        differences.columns[count] = min(row.columns[i], query.columns[j])
        differences.values[count] = fabs(row.values[i] * <double>is_in_row - query.values[j] * <double>is_in_query)
        i += is_in_row
        j += is_in_query
        count += 1
    _terminate_sparse_vector(&computer.summands, count)
    _scale_sparse_vector(computer.metric, &computer.summands)


cdef inline double _compute_sparse_distance(
    _SparseDistanceComputer* computer, Py_ssize_t row_id, Py_ssize_t position
) noexcept nogil:
    cdef const _SparseMetricParams* metric = computer.metric
    cdef _SparseVector* summands = &computer.summands
    cdef double dot_product, union_size, squared_norm = computer.reduced_norms[position]
    if metric.bound_kind == _COSINE_BOUND:
        if _is_safe_squared_norm(squared_norm):
            _read_matching_terms(computer, row_id)
        else:  # rescaling needs every term
            _read_csr_row(computer.rows, row_id, &computer.row)
        squared_norm = _prepare_sparse_angular_vector(metric, &computer.row, squared_norm)
        _multiply_by_query(computer)
        dot_product = _sum_in_dense_order(VALUE, &computer.row)
        if metric.kind == COSINE:
            return compute_cosine(dot_product, squared_norm, computer.query_squared_norm)
        union_size = squared_norm + computer.query_squared_norm - dot_product  # Jaccard
        return (union_size - dot_product) / union_size if union_size else 0

    _read_csr_row(computer.rows, row_id, &computer.row)
    _compute_sparse_differences(computer)
    if metric.bound_kind == _L1_BOUND:
        return _sum_in_dense_order(VALUE, summands) / metric.divisor
    cdef double squared_distance = _sum_in_dense_order(SQUARE, summands)
    if metric.kind == SQEUCLIDEAN:
        return squared_distance
    if squared_distance >= MIN_SAFE_SUM:
        return sqrt(squared_distance)
    cdef int exponent = rescale_by_power_of_two(summands.values, summands.term_count)
    return ldexp(sqrt(_sum_in_dense_order(SQUARE, summands)), exponent)


cdef void _compute_sparse_distances(
    const QueryState* state, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    """The DistanceFunction of the sparse index."""
    cdef _SparseDistanceComputer* computer = <_SparseDistanceComputer*>state.context.distance_computer
    cdef const int32_t* row_ids = state.context.storage.row_ids
    cdef Py_ssize_t i, row_id
    for i in range(count):
        prefetch(computer.rows.row_offsets + row_ids[positions[i]])
        prefetch(computer.reduced_norms + positions[i])
    for i in range(min(count, _CSR_PREFETCH_DISTANCE)):
        _prefetch_csr_row(computer.rows, row_ids[positions[i]])
    for i in range(count):
        if i + _CSR_PREFETCH_DISTANCE < count:
            _prefetch_csr_row(computer.rows, row_ids[positions[i + _CSR_PREFETCH_DISTANCE]])
        row_id = row_ids[positions[i]]
        distances[i] = _compute_sparse_distance(computer, row_id, positions[i])
        state.context.work_since_check += 2 * (_get_term_count(computer.rows, row_id) + computer.query.term_count)
