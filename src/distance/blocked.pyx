# Cache-blocked distances from many queries to one block of long rows, with panel packing as in GotoBLAS. For each
# panel of columns, the rows' values are converted to float64 once and stay in the L1 cache, and a query's values stay
# in registers. Each pair's partial sums are stored between panels, so the summands and their order are those of
# dense.pyx.

cdef enum:
    BLOCK_ROWS = 64  # the bits in a row mask
    _MIN_BLOCKED_COLUMNS = 256  # on shorter rows, tracking the pairs costs as much as the panels save
    _MAX_CACHED_BYTES = 16 << 20  # of rows that stay in a typical last-level cache

cdef extern from *:
    enum:
        PANEL_COLUMNS "(D_LANES < 8 ? 32 : 64)"  # a query's part of a panel must fit in the vector registers

cdef struct DistanceBlock:
    double panel[BLOCK_ROWS * PANEL_COLUMNS]
    double norm_partial_sums[BLOCK_ROWS * PARTIAL_SUM_COUNT]  # of each row's squared norm, for COSINE
    # Input:
    const int32_t* row_positions  # BLOCK_ROWS entries for this block, followed by those of the next, to prefetch
    Py_ssize_t row_count, next_row_count
    Py_ssize_t query_count
    const QueryVector** queries
    uint64_t* row_masks  # for each query, the rows that are its candidates
    # Output, with one entry for each (query, row) pair, ordered by query and then by row:
    double* pair_partial_sums  # PARTIAL_SUM_COUNT for each pair
    const QueryVector** pair_queries
    int32_t* pair_positions
    uint8_t* pair_row_indices  # within the block
    double* pair_distances


cdef DistanceBlock* create_distance_block(Py_ssize_t max_query_count, Scratch scratch) except NULL nogil:
    cdef DistanceBlock* block = <DistanceBlock*>scratch.allocate(sizeof(DistanceBlock))
    cdef Py_ssize_t pair_capacity = max_query_count * BLOCK_ROWS + D_LANES
    block.queries = <const QueryVector**>scratch.allocate(max_query_count * sizeof(QueryVector*))
    block.row_masks = <uint64_t*>scratch.allocate(max_query_count * sizeof(uint64_t))
    block.pair_partial_sums = <double*>scratch.allocate(pair_capacity * PARTIAL_SUM_COUNT * sizeof(double))
    block.pair_queries = <const QueryVector**>scratch.allocate(pair_capacity * sizeof(QueryVector*))
    block.pair_positions = <int32_t*>scratch.allocate(pair_capacity * sizeof(int32_t))
    block.pair_distances = <double*>scratch.allocate(pair_capacity * sizeof(double))
    block.pair_row_indices = <uint8_t*>scratch.allocate(pair_capacity * sizeof(uint8_t))
    return block


cdef inline bint supports_blocked_refinement(const RowStorage* storage) noexcept nogil:
    """Return whether compute_block_distances applies and is faster, for queries without `has_categorical_or_nan`."""
    cdef MetricKind kind = storage.metric.kind
    if storage.rows.type_code not in b"dfe" or storage.rows.column_count < _MIN_BLOCKED_COLUMNS:
        return False
    # With narrower vectors, a panel of float64 is slower to read than cached float32 rows are to convert.
    if LANES < 16 and storage.rows.type_code == b"f":
        if storage.rows.row_count * storage.rows.row_bytes <= _MAX_CACHED_BYTES:
            return False
    return kind in (EUCLIDEAN, MANHATTAN, INNER_PRODUCT) or (kind == COSINE and not storage.metric.is_scaled)


cdef inline void _pack_panel(
    DistanceBlock* block, const real* values, Py_ssize_t row_stride, Py_ssize_t column_count
) noexcept nogil:
    """Convert `column_count` values of each row to float64, padded with zeros to a multiple of PARTIAL_SUM_COUNT."""
    cdef Py_ssize_t i, position, tail_start = (column_count - 1) & -PARTIAL_SUM_COUNT
    cdef double* out
    for i in range(block.row_count):
        position = block.row_positions[i]
        out = block.panel + i * PANEL_COLUMNS
        if column_count == PANEL_COLUMNS:
            read_reals(values + position * row_stride, PANEL_COLUMNS, out)
        else:
            memset(out + tail_start, 0, PARTIAL_SUM_COUNT * sizeof(double))
            read_reals(values + position * row_stride, column_count, out)


cdef inline double* _accumulate_query_pairs(
    SummandKind kind, const double* panel, uint64_t row_mask, const double* query, const double* factor,
    Py_ssize_t column_count, double* partial_sums,
) noexcept nogil:
    """Add one panel to the partial sums of one query's pairs. Return the partial sums of the next query."""
    cdef double query_copy[PANEL_COLUMNS]  # cannot alias `partial_sums`, so it can stay in registers
    cdef f64v total
    cdef const double* row
    cdef Py_ssize_t j, offset
    cdef bint subtract_via_fma
    for j from 0 <= j < column_count by D_LANES:
        d_store(query_copy + j, d_load(query + j))
    while row_mask:
        row = panel + find_lowest_bit64(row_mask) * PANEL_COLUMNS
        row_mask &= row_mask - 1
        for offset from 0 <= offset < PARTIAL_SUM_COUNT by D_LANES:
            total = d_load(partial_sums + offset)
            for j from 0 <= j < column_count by PARTIAL_SUM_COUNT:
                subtract_via_fma = j & PARTIAL_SUM_COUNT  # in every other iteration, to balance the execution ports
                total = d_add(total, compute_summand(kind, row, query_copy, factor, j + offset, subtract_via_fma))
            d_store(partial_sums + offset, total)
        partial_sums += PARTIAL_SUM_COUNT
    return partial_sums


cdef inline void _accumulate_panel(
    SummandKind kind, DistanceBlock* block, const Matrix* rows, Py_ssize_t start_column, const double* factor,
    Py_ssize_t column_count,
) noexcept nogil:
    """Add one panel to the partial sums of all pairs, and prefetch the next panel, spread evenly over the queries."""
    cdef Py_ssize_t i, offset, item_bytes = rows.row_bytes // rows.column_count, query_count = block.query_count
    cdef double* partial_sums = block.pair_partial_sums
    # The last panel of this block is followed by the first panel of the next.
    cdef bint is_last_panel = start_column + PANEL_COLUMNS >= rows.column_count
    cdef const int32_t* prefetch_positions = block.row_positions + (BLOCK_ROWS if is_last_panel else 0)
    cdef Py_ssize_t prefetch_count = block.next_row_count if is_last_panel else block.row_count
    cdef Py_ssize_t prefetch_offset = 0 if is_last_panel else (start_column + PANEL_COLUMNS) * item_bytes
    cdef Py_ssize_t prefetch_credit = 0  # a query adds BLOCK_ROWS, and a prefetched row subtracts query_count
    cdef const char* prefetch_address
    cdef const double* query
    if factor != NULL:
        factor += start_column
    for i in range(query_count):
        prefetch_credit += BLOCK_ROWS
        while prefetch_credit > 0 and prefetch_count:
            prefetch_address = get_row_pointer(rows, prefetch_positions[0]) + prefetch_offset
            prefetch_positions += 1
            prefetch_count -= 1
            prefetch_credit -= query_count
            for offset from 0 <= offset <= PANEL_COLUMNS * item_bytes by CACHE_LINE_BYTES:
                prefetch_l2(prefetch_address + offset)
        query = block.queries[i].values + start_column
        partial_sums = _accumulate_query_pairs(
            kind, block.panel, block.row_masks[i], query, factor, column_count, partial_sums
        )


cdef inline void _accumulate_all_panels(
    SummandKind kind, DistanceBlock* block, const Matrix* rows, const double* factor, bint needs_row_norms=False
) noexcept nogil:
    cdef Py_ssize_t start_column, panel_width, column_count = rows.column_count
    cdef uint64_t all_rows_mask = ~<uint64_t>0 >> (BLOCK_ROWS - block.row_count)
    for start_column from 0 <= start_column < column_count by PANEL_COLUMNS:
        panel_width = min(column_count - start_column, <Py_ssize_t>PANEL_COLUMNS)
        if rows.type_code == b"d":
            _pack_panel(block, <const double*>rows.data + start_column, column_count, panel_width)
        elif rows.type_code == b"f":
            _pack_panel(block, <const float*>rows.data + start_column, column_count, panel_width)
        else:
            _pack_panel(block, <const float16*>rows.data + start_column, column_count, panel_width)
        panel_width = ceil_div(panel_width, PARTIAL_SUM_COUNT) * PARTIAL_SUM_COUNT
        if needs_row_norms:  # SQUARE ignores the query argument
            _accumulate_query_pairs(
                SQUARE, block.panel, all_rows_mask, block.panel, NULL, panel_width, block.norm_partial_sums
            )
        if panel_width == PANEL_COLUMNS:  # a constant width unrolls the loops
            _accumulate_panel(kind, block, rows, start_column, factor, PANEL_COLUMNS)
        else:
            _accumulate_panel(kind, block, rows, start_column, factor, panel_width)


cdef inline Py_ssize_t _expand_row_masks(DistanceBlock* block) noexcept nogil:
    """Write the query and the row of each pair, and return the number of pairs."""
    cdef Py_ssize_t i, row_index, pair_count = 0
    cdef uint64_t row_mask
    for i in range(block.query_count):
        row_mask = block.row_masks[i]
        while row_mask:
            row_index = find_lowest_bit64(row_mask)
            row_mask &= row_mask - 1
            block.pair_positions[pair_count] = block.row_positions[row_index]
            block.pair_row_indices[pair_count] = row_index
            block.pair_queries[pair_count] = block.queries[i]
            pair_count += 1
    return pair_count


cdef void compute_block_distances(const RowStorage* storage, DistanceBlock* block) noexcept nogil:
    """Fill the output fields of `block` from its input fields."""
    cdef const MetricParams* metric = &storage.metric
    cdef double row_squared_norms[BLOCK_ROWS]
    cdef double lane_squared_norms[D_LANES]
    cdef f64v totals
    cdef Py_ssize_t i, lane, lane_count, pair_count = _expand_row_masks(block)
    memset(block.pair_partial_sums, 0, (pair_count + D_LANES) * PARTIAL_SUM_COUNT * sizeof(double))
    memset(lane_squared_norms, 0, sizeof(lane_squared_norms))
    if metric.kind == COSINE:
        memset(block.norm_partial_sums, 0, sizeof(block.norm_partial_sums))
        _accumulate_all_panels(PRODUCT, block, &storage.rows, NULL, True)
        for i from 0 <= i < BLOCK_ROWS by D_LANES:
            d_store(row_squared_norms + i, reduce_partial_sums(block.norm_partial_sums + i * PARTIAL_SUM_COUNT))
    elif metric.kind == INNER_PRODUCT:
        _accumulate_all_panels(PRODUCT, block, &storage.rows, NULL)
    elif metric.kind == MANHATTAN:
        _accumulate_all_panels(ABSOLUTE_DIFF, block, &storage.rows, metric.factor if metric.is_scaled else NULL)
    elif metric.is_scaled:
        _accumulate_all_panels(SQUARED_DIFF, block, &storage.rows, metric.factor)
    else:
        _accumulate_all_panels(SQUARED_DIFF, block, &storage.rows, NULL)
    for i from 0 <= i < pair_count by D_LANES:
        lane_count = min(pair_count - i, <Py_ssize_t>D_LANES)
        if metric.kind == COSINE:
            for lane in range(lane_count):
                lane_squared_norms[lane] = row_squared_norms[block.pair_row_indices[i + lane]]
        totals = reduce_partial_sums(block.pair_partial_sums + i * PARTIAL_SUM_COUNT)
        _finalize_distances(
            storage, <_PerRowQuery>block.pair_queries + i, metric.kind, totals, d_load(lane_squared_norms),
            block.pair_positions + i, lane_count, block.pair_distances + i,
        )
