# Sparse rows: a view of compressed sparse row (CSR) arrays, one row as a vector of terms, and that vector's embedding.

cdef enum:
    _MAX_CSR_PREFETCH_LINES = 8

cdef struct _CsrMatrix:
    const int64_t* row_offsets
    const char* columns
    const char* values
    Py_ssize_t column_bytes  # int32 or int64
    Py_ssize_t value_bytes  # float32 or float64

cdef struct _SparseVector:
    # One row, widened to 64 bits. After the last term come the column INT64_MAX and a SIMD vector of zeros.
    int64_t* columns
    double* values
    Py_ssize_t term_count

cdef enum _SparseBoundKind:  # the identity that gives the reduced distance between embeddings x and q
    _COSINE_BOUND  # 1 - cosine
    _L2_BOUND  # |x|**2 + |q|**2 - 2 |x| |q| cosine
    _L1_BOUND  # |x| + |q| - 2 sum(min(|x_j|, |q_j|)), with L1 norms

_SPARSE_BOUND_KINDS = {"cosine": _COSINE_BOUND, "l2": _L2_BOUND, "l1": _L1_BOUND}

cdef struct _SparseMetricParams:
    MetricKind kind
    _SparseBoundKind bound_kind
    const double* factor  # for each column, or NULL
    double divisor
    bint is_binarized  # every nonzero value or difference counts as 1
    double typical_value  # embeddings are divided by it, which keeps them within the range of float32

cdef double _MAX_EMBEDDED_MAGNITUDE = 1e17  # clamping norms and magnitudes to this can only lower a bound

# Row p has all bits set in element p, and selects partial sum p.
cdef uint64_t _PARTIAL_SUM_MASKS[PARTIAL_SUM_COUNT * PARTIAL_SUM_COUNT]
_PARTIAL_SUM_MASKS[:] = np.eye(PARTIAL_SUM_COUNT, dtype=np.uint64).ravel() * np.uint64(0xFFFFFFFFFFFFFFFF)


cdef _CsrMatrix _view_csr(arrays) except *:
    """`arrays` is a knn_fast._search.backends.sparse.CsrArrays, which the caller must keep alive."""
    return _CsrMatrix(
        row_offsets=<const int64_t*>get_readonly_pointer(arrays.row_offsets),
        columns=get_readonly_pointer(arrays.columns),
        values=get_readonly_pointer(arrays.values),
        column_bytes=arrays.columns.itemsize,
        value_bytes=arrays.values.itemsize,
    )


cdef inline Py_ssize_t _get_term_count(const _CsrMatrix* rows, Py_ssize_t row) noexcept nogil:
    return rows.row_offsets[row + 1] - rows.row_offsets[row]


cdef inline int64_t _get_csr_column(const _CsrMatrix* rows, Py_ssize_t offset) noexcept nogil:
    if rows.column_bytes == sizeof(int64_t):
        return (<const int64_t*>rows.columns)[offset]
    return (<const int32_t*>rows.columns)[offset]


cdef inline double _get_csr_value(const _CsrMatrix* rows, Py_ssize_t offset) noexcept nogil:
    if rows.value_bytes == sizeof(double):
        return (<const double*>rows.values)[offset]
    return (<const float*>rows.values)[offset]


cdef inline void _prefetch_csr_row(const _CsrMatrix* rows, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t line, start = rows.row_offsets[row]
    for line in range(_MAX_CSR_PREFETCH_LINES):
        prefetch(rows.columns + start * rows.column_bytes + line * CACHE_LINE_BYTES)
        prefetch(rows.values + start * rows.value_bytes + line * CACHE_LINE_BYTES)
        if line * CACHE_LINE_BYTES > _get_term_count(rows, row) * <Py_ssize_t>sizeof(int32_t):
            break


cdef _SparseVector _create_sparse_vector(Py_ssize_t max_term_count, Scratch scratch) except *:
    return _SparseVector(
        columns=<int64_t*>scratch.allocate((max_term_count + 1) * sizeof(int64_t)),
        values=<double*>scratch.allocate((max_term_count + D_LANES) * sizeof(double)),
        term_count=0,
    )


cdef inline void _terminate_sparse_vector(_SparseVector* vector, Py_ssize_t term_count) noexcept nogil:
    vector.term_count = term_count
    vector.columns[term_count] = INT64_MAX
    d_store(vector.values + term_count, d_broadcast(0))


cdef void _read_csr_row(const _CsrMatrix* rows, Py_ssize_t row, _SparseVector* vector) noexcept nogil:
    cdef Py_ssize_t j, start = rows.row_offsets[row], term_count = _get_term_count(rows, row)
    cdef int64_t* columns = vector.columns
    cdef _CsrMatrix source = rows[0]  # a copy, which the stores below cannot alias
    for j in range(term_count):
        columns[j] = _get_csr_column(&source, start + j)
    if rows.value_bytes == sizeof(double):
        convert_to_doubles(<const double*>rows.values + start, term_count, vector.values)
    else:
        convert_to_doubles(<const float*>rows.values + start, term_count, vector.values)
    _terminate_sparse_vector(vector, term_count)


cdef inline double _sum_in_dense_order(SummandKind summand_kind, const _SparseVector* vector) noexcept nogil:
    """Return the sum of each VALUE or SQUARE, in the order that compute_ordered_sum uses for the dense row."""
    cdef f64v partial_sums[PARTIAL_VECTORS]
    cdef double stored_sums[PARTIAL_SUM_COUNT]
    cdef const uint64_t* mask
    cdef f64v summand
    cdef Py_ssize_t j, v
    for v in range(PARTIAL_VECTORS):
        partial_sums[v] = d_broadcast(0)
    for j in range(vector.term_count):
        summand = d_broadcast(vector.values[j])
        mask = _PARTIAL_SUM_MASKS + PARTIAL_SUM_COUNT * (vector.columns[j] & (PARTIAL_SUM_COUNT - 1))
        if summand_kind == SQUARE:
            summand = d_mul(summand, summand)
        for v in range(PARTIAL_VECTORS):
            partial_sums[v] = d_add(partial_sums[v], d_and(summand, mask + v * D_LANES))
    for v in range(PARTIAL_VECTORS):
        d_store(stored_sums + v * D_LANES, partial_sums[v])
    return compute_ordered_sum(VALUE, stored_sums, NULL, NULL, PARTIAL_SUM_COUNT)


cdef inline void _scale_sparse_vector(const _SparseMetricParams* metric, _SparseVector* vector) noexcept nogil:
    """Apply the metric's binarization and column factors in place."""
    cdef Py_ssize_t j
    cdef double* values = vector.values
    if metric.is_binarized:
        for j in range(vector.term_count):
            values[j] = values[j] != 0
    if metric.factor != NULL:
        for j in range(vector.term_count):
            values[j] *= metric.factor[vector.columns[j]]


cdef float _embed_sparse_vector(
    const _SparseMetricParams* metric, _SparseVector* vector, float* weights, double* reduced_norm
) noexcept nogil:
    """Write the embedding to `weights`, as magnitudes for L1 and otherwise as a unit vector, and return its norm.

    `reduced_norm` receives the L1 or squared L2 norm exactly as refinement sums it. `vector.values` is overwritten.
    """
    cdef Py_ssize_t j, term_count = vector.term_count
    cdef double* values = vector.values
    cdef double scale = 1 / metric.typical_value
    _scale_sparse_vector(metric, vector)
    if metric.bound_kind == _L1_BOUND:
        for j in range(term_count):
            values[j] = fabs(values[j])
            weights[j] = <float>min(values[j] * scale, _MAX_EMBEDDED_MAGNITUDE)
        reduced_norm[0] = _sum_in_dense_order(VALUE, vector)
        return <float>min(reduced_norm[0] * scale, _MAX_EMBEDDED_MAGNITUDE)

    cdef double squared_norm = _sum_in_dense_order(SQUARE, vector)
    cdef int exponent = 0
    reduced_norm[0] = squared_norm
    if squared_norm < MIN_SAFE_SUM:
        exponent = rescale_by_power_of_two(values, term_count)
        squared_norm = sum_squares(values, term_count)
    cdef double norm = sqrt(squared_norm)
    cdef double inverse_norm = 1 / norm if norm > 0 else 0
    for j in range(term_count):
        weights[j] = <float>(values[j] * inverse_norm)
    if exponent:
        norm = ldexp(norm, exponent)
    return <float>min(norm * scale, _MAX_EMBEDDED_MAGNITUDE)


cdef inline bint _has_exact_sums(
    const _SparseMetricParams* metric, const _SparseVector* vector, double reduced_norm
) noexcept nogil:
    """After _embed_sparse_vector: return whether the values are small integers, which add up exactly in any order."""
    cdef Py_ssize_t j
    if metric.bound_kind == _COSINE_BOUND or metric.factor != NULL or not reduced_norm < 2.0 ** 50:
        return False
    for j in range(vector.term_count):
        if vector.values[j] != <double><int64_t>vector.values[j]:
            return False
    return True


def fingerprint_sparse_rows(rows, uint32_t[:, ::1] fingerprints):
    """Write two hashes for each of the CSR `rows`: one of its columns and one of its values."""
    cdef _CsrMatrix csr = _view_csr(rows)
    cdef Py_ssize_t row, start, term_count
    with nogil:
        for row in range(fingerprints.shape[0]):
            start = csr.row_offsets[row]
            term_count = _get_term_count(&csr, row)
            fingerprints[row, 0] = hash_bytes(csr.columns + start * csr.column_bytes, term_count * csr.column_bytes)
            fingerprints[row, 1] = hash_bytes(csr.values + start * csr.value_bytes, term_count * csr.value_bytes)
