# The state of the direct scan's filter, and the loading of a block of rows, which also validates them.
#
# Long rows fill the lanes with columns, and a block is one tile. For short rows the horizontal sums would dominate, so
# several tiles are transposed into one block, and each lane holds a row.

cdef enum:
    _MAX_SCALAR_TRANSPOSE_COLUMNS = 15

cdef enum _Comparison:
    _SQUARED_DIFFERENCE
    _ABSOLUTE_DIFFERENCE
    _MAX_DIFFERENCE  # requires a transposed block
    _CODE_PRODUCT

cdef struct _ProductTerms:
    # Under _CODE_PRODUCT the bound is row term + query term + row factor * query factor * (dot product + margin).
    float term, factor

cdef struct _RowSelection:
    # The rows that are searched. A candidate's "position" is its index in this selection.
    const int32_t* matrix_rows  # NULL selects all
    Py_ssize_t count
    Py_ssize_t overreadable_count  # see _count_overreadable_rows

cdef struct _DirectFilter:
    const RowStorage* storage
    _RowSelection selection
    _TileFormat tile_format
    _Comparison comparison
    bint is_transposed
    bint has_tight_bounds  # every candidate's lower bound is its reduced distance, up to rounding
    Py_ssize_t code_word_count
    float round_down_factor, product_margin
    # The queries of the group:
    QueryState* states
    Py_ssize_t query_count
    float* query_offsets
    float* query_codes
    _ProductTerms* query_terms
    # The current range of rows, and the start of the one that is scanned next:
    Py_ssize_t range_stop, next_range_start
    # The current block:
    double* converted_rows
    float* offsets
    float* codes
    float* transposed_words
    float row_terms[_TRANSPOSED_ROWS]
    float row_factors[_TRANSPOSED_ROWS]


cdef inline uint32_t _find_bounded_lanes(const MetricParams* metric, f32v squared_norms) noexcept nogil:
    """Return the mask of the vectors for which the float32 bounds hold. Those have no NaN or infinity."""
    cdef uint32_t mask = f_le(squared_norms, f_broadcast(_MAX_TILE_SQUARED_NORM))
    if metric.kind == COSINE:
        mask &= f_le(f_broadcast(_MIN_TILE_SQUARED_NORM), squared_norms)
    return mask


cdef void _prune_by_tight_bounds(QueryState* state) noexcept nogil:
    """Drop the candidates that k others are nearer than, without refining any. Requires `has_tight_bounds`."""
    cdef Py_ssize_t i, count = state.candidate_count, effective_k = state.context.effective_k
    cdef float minimums[2 * LANES + 2 * LANES]  # with the padding that selection needs
    cdef float* bounds = state.lower_bounds
    cdef f32v even = f_broadcast(INFINITY), odd = even
    if count <= effective_k:
        return
    # The minimums of disjoint subsets belong to distinct rows, so their k-th smallest is an upper bound too.
    if count > 2 * LANES and 3 * effective_k <= 4 * LANES:
        f_store(bounds + count, even)
        f_store(bounds + count + LANES, even)
        for i from 0 <= i < count by 2 * LANES:
            even = f_min(even, f_load(bounds + i))
            odd = f_min(odd, f_load(bounds + i + LANES))
        f_store(minimums, even)
        f_store(minimums + LANES, odd)
        bounds, count = minimums, 2 * LANES
    update_threshold_from_upper_bound(state, select_approximate_kth(bounds, count, effective_k))
    prune_candidates(state)


cdef int _shrink_candidates(const _DirectFilter* scan, QueryState* state) except -1 nogil:
    if scan.has_tight_bounds:
        _prune_by_tight_bounds(state)
        if 2 * state.candidate_count <= state.context.candidate_capacity:
            return 0
    return refine_best_candidates(state)


cdef inline int _reserve_block(const _DirectFilter* scan, QueryState* state) except -1 nogil:
    """Make space for the candidates of one more block. The capacity is at least two blocks."""
    if state.candidate_count + _TRANSPOSED_ROWS > state.context.candidate_capacity:
        _shrink_candidates(scan, state)
    return 0


cdef inline int _offer_rows(
    const _DirectFilter* scan, QueryState* state, f32v lower_bounds, Py_ssize_t position, uint32_t mask
) except -1 nogil:
    append_candidates(state, lower_bounds, position, mask)
    return _reserve_block(scan, state)


cdef f32v _convert_tile(_DirectFilter* scan, Py_ssize_t position, Py_ssize_t row_count) noexcept nogil:
    """Write the offsets of rows that cannot be read in place, and return their squared norms."""
    cdef const double* rows[LANES]
    cdef double* row = scan.converted_rows
    cdef Py_ssize_t i
    for i in range(LANES):
        if i < row_count:
            row = scan.converted_rows + i * scan.tile_format.stride
            read_row(&scan.storage.rows, get_selected_index(scan.selection.matrix_rows, position + i), row)
        rows[i] = row
    return _write_offsets(scan.tile_format, rows, scan.offsets)


cdef int _exclude_unbounded_rows(
    _DirectFilter* scan, Py_ssize_t position, Py_ssize_t row_count, uint32_t bounded_mask, float* row_terms
) except -1 nogil:
    """Give the lanes outside `bounded_mask` an infinite bound. Validate those that are rows, and offer them at 0."""
    cdef const RowStorage* storage = scan.storage
    cdef Py_ssize_t i, matrix_row
    cdef QueryVector row  # a row is valid if it would be as a query
    row.values = scan.converted_rows
    row.expected_differences = NULL
    for i in range(LANES):
        if bounded_mask >> i & 1:
            continue
        _clear_tile_row(&scan.tile_format, scan.offsets, i)
        if scan.comparison != _CODE_PRODUCT:
            scan.offsets[i * scan.tile_format.stride] = INFINITY
        row_terms[i] = INFINITY
        if i < row_count:
            matrix_row = get_selected_index(scan.selection.matrix_rows, position + i)
            d_store(row.values + ((storage.metric.column_count - 1) & -D_LANES), d_broadcast(0))  # the padding
            if not read_query(&storage.metric, &storage.rows, matrix_row, &row):
                with gil:
                    raise InvalidRowError(matrix_row)
    cdef uint32_t unbounded_mask = ~bounded_mask & make_prefix_mask(row_count)
    if unbounded_mask:
        scan.has_tight_bounds = False
        for i in range(scan.query_count):
            _offer_rows(scan, scan.states + i, f_broadcast(0), position, unbounded_mask)
    return 0


cdef inline bint _locate_rows(const _DirectFilter* scan, Py_ssize_t position, const char** rows) noexcept nogil:
    """Write the addresses of LANES rows, and return whether they may be read in whole vectors."""
    cdef const Matrix* matrix = &scan.storage.rows
    cdef Py_ssize_t i, last_row = position + LANES - 1
    if scan.selection.matrix_rows == NULL:
        for i in range(LANES):
            rows[i] = get_row_pointer(matrix, position + i)
    else:
        last_row = 0
        for i in range(LANES):
            rows[i] = get_row_pointer(matrix, scan.selection.matrix_rows[position + i])
            last_row = max(last_row, scan.selection.matrix_rows[position + i])
    return last_row < scan.selection.overreadable_count


cdef inline int _load_tile(
    _DirectFilter* scan, Py_ssize_t position, Py_ssize_t row_count, Py_ssize_t block_row
) except -1 nogil:
    """Load 1 to LANES rows into `offsets`, and into `codes` if those are compared. They start at `block_row`."""
    cdef char type_code = scan.storage.rows.type_code
    cdef const char* rows[LANES]
    cdef f32v squared_norms
    if row_count < LANES or type_code not in b"fd" or not _locate_rows(scan, position, rows):
        squared_norms = _convert_tile(scan, position, row_count)
    elif type_code == b"f":
        squared_norms = _write_offsets(scan.tile_format, <const float**>rows, scan.offsets)
    else:
        squared_norms = _write_offsets(scan.tile_format, <const double**>rows, scan.offsets)

    cdef MetricKind kind = scan.storage.metric.kind
    cdef f32v norms = squared_norms
    if scan.comparison == _CODE_PRODUCT:
        norms = _get_clamped_norms(squared_norms)
        f_store(scan.row_factors + block_row, f_broadcast(1) if kind == COSINE else norms)
        f_store(scan.row_terms + block_row, f_mul(squared_norms, f_broadcast(scan.round_down_factor)))
        if kind == COSINE or kind == INNER_PRODUCT:
            f_store(scan.row_terms + block_row, f_broadcast(0))
    cdef uint32_t bounded_mask = _find_bounded_lanes(&scan.storage.metric, squared_norms) & make_prefix_mask(row_count)
    if bounded_mask != make_prefix_mask(LANES):
        _exclude_unbounded_rows(scan, position, row_count, bounded_mask, scan.row_terms + block_row)
    if scan.comparison == _CODE_PRODUCT:
        _write_codes(scan.tile_format.stride, scan.code_word_count, scan.offsets, norms, scan.codes)
    return 0


cdef inline bint _try_transpose_in_place(
    _DirectFilter* scan, Py_ssize_t position, Py_ssize_t row_count
) noexcept nogil:
    """Short rows would leave most of a tile's lanes empty, so they skip it if they need no quantization."""
    cdef const Matrix* matrix = &scan.storage.rows
    cdef const char* rows = get_row_pointer(matrix, position)
    if scan.comparison == _CODE_PRODUCT or scan.selection.matrix_rows != NULL:
        return False
    if matrix.column_count > _MAX_SCALAR_TRANSPOSE_COLUMNS:
        return False
    if matrix.type_code == b"f":
        return _write_transposed_offsets(scan.tile_format, <const float*>rows, row_count, scan.transposed_words)
    if matrix.type_code == b"d":
        return _write_transposed_offsets(scan.tile_format, <const double*>rows, row_count, scan.transposed_words)
    return False


cdef int _load_block(_DirectFilter* scan, Py_ssize_t position, Py_ssize_t row_count) except -1 nogil:
    cdef bint uses_codes = scan.comparison == _CODE_PRODUCT
    cdef Py_ssize_t i, word_count = scan.code_word_count if uses_codes else scan.tile_format.column_count
    cdef const float* tile = scan.codes if uses_codes else scan.offsets
    if scan.is_transposed and row_count < _TRANSPOSED_ROWS:
        memset(scan.transposed_words, 0, word_count * _TRANSPOSED_ROWS * sizeof(float))
    if scan.is_transposed and _try_transpose_in_place(scan, position, row_count):
        return 0
    for i from 0 <= i < row_count by LANES:
        _load_tile(scan, position + i, min(row_count - i, <Py_ssize_t>LANES), i)
        if scan.is_transposed:
            _transpose_tile(tile, scan.tile_format.stride, word_count, scan.transposed_words + i)
    return 0
