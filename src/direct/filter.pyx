# The filter of the direct scan. It bounds the distances from every query of a group to a block of rows, either from the
# differences of their offsets or from the dot products of their codes.

cdef enum:
    _MIN_PREFETCH_BYTES = 2048  # from the current block to the one that is prefetched
    _MIN_PREFETCHED_ROW_BYTES = 128  # the processor's own prefetcher keeps up with shorter consecutive rows
    _SHORT_SCAN_CAPACITIES = 32  # rows for each entry of a candidate buffer
    _BLOCK_MASK_BITS = 64
    _MAX_IN_PLACE_QUERIES = 3  # more of them amortize the stores of a tile


cdef inline f32v _accumulate_offsets(f32v total, f32v rows, f32v query, _Comparison comparison) noexcept nogil:
    if comparison == _MAX_DIFFERENCE:
        return f_max(total, f_abs(f_sub(query, rows)))
    return f_accumulate(total, f_sub(query, rows), comparison == _SQUARED_DIFFERENCE)


cdef inline f32v _bound_by_products(
    const _DirectFilter* scan, Py_ssize_t query_index, Py_ssize_t block_row, f32v dot_products
) noexcept nogil:
    cdef _ProductTerms query = scan.query_terms[query_index]
    cdef f32v terms = f_add(f_load(scan.row_terms + block_row), f_broadcast(query.term))
    cdef f32v factors = f_mul(f_load(scan.row_factors + block_row), f_broadcast(query.factor))
    return f_fma(factors, f_add(dot_products, f_broadcast(scan.product_margin)), terms)


cdef inline f32v _bound_tile(const _DirectFilter* scan, Py_ssize_t query_index, _Comparison comparison) noexcept nogil:
    cdef Py_ssize_t i, j, stride = scan.tile_format.stride
    cdef const float* query_offsets = scan.query_offsets + query_index * stride
    cdef const float* query_codes = scan.query_codes + query_index * stride
    cdef f32v row_offsets
    cdef f32v totals[LANES]
    cdef i32v products[LANES]
    for i in range(LANES):
        totals[i] = f_broadcast(0)
        products[i] = i_broadcast(0)
    if comparison != _CODE_PRODUCT:
        for j from 0 <= j < scan.tile_format.column_count by LANES:
            for i in range(LANES):
                row_offsets = f_load(scan.offsets + i * stride + j)
                totals[i] = _accumulate_offsets(totals[i], row_offsets, f_load(query_offsets + j), comparison)
        return f_reduce_add_each(totals)
    for j from 0 <= j < scan.code_word_count by LANES:
        for i in range(LANES):
            products[i] = i_dot_int16(products[i], i_load(scan.codes + i * stride + j), i_load(query_codes + j))
    for i in range(LANES):
        totals[i] = i_to_float(products[i])
    return _bound_by_products(scan, query_index, 0, f_reduce_add_each(totals))


cdef inline int _offer_transposed_rows(
    const _DirectFilter* scan, QueryState* state, const f32v* lower_bounds, Py_ssize_t position, Py_ssize_t row_count
) except -1 nogil:
    """Append the rows of a block that are within the threshold. The buffer has space for a whole block."""
    cdef float* candidate_bounds = state.lower_bounds
    cdef int32_t* positions = state.positions
    cdef Py_ssize_t v, start, row, count = state.candidate_count
    cdef float bounds[_TRANSPOSED_ROWS]
    cdef f32v threshold = f_broadcast(state.threshold)
    cdef uint64_t mask
    if state.threshold == FLOAT_MAX and scan.has_tight_bounds:  # every row passes, and no bound is negative
        for v in range(_TRANSPOSED_TILE_COUNT):
            f_store(candidate_bounds + count + v * LANES, lower_bounds[v])
            i_store(positions + count + v * LANES, i_add(i_load(LANE_INDICES), i_broadcast(position + v * LANES)))
        count += row_count
    elif state.threshold == FLOAT_MAX:  # every row with a finite bound passes
        for start from 0 <= start < row_count by LANES:
            mask = f_le(lower_bounds[start // LANES], threshold) & make_prefix_mask(row_count - start)
            append_candidates(state, lower_bounds[start // LANES], position + start, mask)
        count = state.candidate_count
    else:  # usually few pass, so they are taken one at a time
        for start from 0 <= start < _TRANSPOSED_ROWS by _BLOCK_MASK_BITS:
            mask = 0
            for v in range(start // LANES, min((start + _BLOCK_MASK_BITS) // LANES, _TRANSPOSED_TILE_COUNT)):
                i_store(bounds + v * LANES, get_nonnegative_bits(lower_bounds[v]))
                mask |= <uint64_t>f_le(lower_bounds[v], threshold) << (v * LANES - start)
            while mask:
                row = start + find_lowest_bit64(mask)
                mask &= mask - 1
                candidate_bounds[count] = bounds[row]
                positions[count] = position + row
                count += row < row_count
    state.candidate_count = count
    return _reserve_block(scan, state)


cdef inline int _filter_transposed_block(
    _DirectFilter* scan, Py_ssize_t query_index, Py_ssize_t position, Py_ssize_t row_count, _Comparison comparison
) except -1 nogil:
    """The tiles past `row_count` hold zeros, and are not offered."""
    cdef Py_ssize_t v, j, query_start = query_index * scan.tile_format.stride
    cdef const float* words = scan.transposed_words
    cdef f32v totals[_TRANSPOSED_TILE_COUNT]
    cdef i32v products[_TRANSPOSED_TILE_COUNT]
    cdef f32v query_offset
    cdef i32v query_word
    for v in range(_TRANSPOSED_TILE_COUNT):
        totals[v] = f_broadcast(0)
        products[v] = i_broadcast(0)
    if comparison == _CODE_PRODUCT:
        for j in range(scan.code_word_count):
            query_word = i_broadcast(read32(scan.query_codes + query_start + j))
            for v in range(_TRANSPOSED_TILE_COUNT):
                products[v] = i_dot_int16(products[v], i_load(words + v * LANES), query_word)
            words += _TRANSPOSED_ROWS
        for v in range(_TRANSPOSED_TILE_COUNT):
            totals[v] = _bound_by_products(scan, query_index, v * LANES, i_to_float(products[v]))
    else:
        for j in range(scan.tile_format.column_count):
            query_offset = f_broadcast(scan.query_offsets[query_start + j])
            for v in range(_TRANSPOSED_TILE_COUNT):
                totals[v] = _accumulate_offsets(totals[v], f_load(words + v * LANES), query_offset, comparison)
            words += _TRANSPOSED_ROWS
    cdef f32v minimum = totals[0]
    for v in range(1, _TRANSPOSED_TILE_COUNT):
        minimum = f_min(minimum, totals[v])
    cdef QueryState* state = scan.states + query_index
    if f_le(minimum, f_broadcast(state.threshold)):
        _offer_transposed_rows(scan, state, totals, position, row_count)
    return 0


cdef inline Py_ssize_t _get_upcoming_position(const _DirectFilter* scan, Py_ssize_t position) noexcept nogil:
    """Map a position past the current range to the next range. The result may exceed the selection."""
    return position if position < scan.range_stop else position - scan.range_stop + scan.next_range_start


cdef inline void _prefetch_selected_rows(const _DirectFilter* scan, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t i
    cdef Py_ssize_t row_count = stop - start
    start = _get_upcoming_position(scan, start)
    stop = min(start + row_count, scan.selection.count)
    for i in range(start, stop):  # first one line of each row, so that their TLB misses overlap
        prefetch_l2(get_row_pointer(&scan.storage.rows, scan.selection.matrix_rows[i]))
    for i in range(start, stop):
        prefetch_row(&scan.storage.rows, scan.selection.matrix_rows[i], MAX_PREFETCH_LINES)


cdef inline Py_ssize_t _filter_in_place(
    _DirectFilter* scan, const cython.floating** rows, Py_ssize_t start, Py_ssize_t stop, bint is_l2
) except -1 nogil:
    """Filter tiles without loading them, and return the position of the first that must be. `rows` is temporary."""
    cdef Py_ssize_t i, position = start
    cdef Py_ssize_t prefetch_distance = max(get_prefetch_distance(&scan.storage.rows), <Py_ssize_t>LANES)
    cdef _TileFormat tile_format = scan.tile_format
    cdef const float* query_offsets
    cdef uint32_t mask
    cdef f32v lower_bounds, max_bound = f_broadcast(_MAX_TILE_SQUARED_NORM if is_l2 else sqrtf(_MAX_TILE_SQUARED_NORM))
    while position + LANES <= stop and _locate_rows(scan, position, <const char**>rows):
        if scan.selection.matrix_rows != NULL:
            _prefetch_selected_rows(scan, position + prefetch_distance, position + prefetch_distance + LANES)
        for i in range(scan.query_count):
            query_offsets = scan.query_offsets + i * tile_format.stride
            lower_bounds = _sum_differences_in_place(tile_format, rows, query_offsets, is_l2)
            if i == 0 and f_le(lower_bounds, max_bound) != make_prefix_mask(LANES):  # a row may be invalid
                return position
            mask = f_le(lower_bounds, f_broadcast(scan.states[i].threshold))
            if mask:
                _offer_rows(scan, scan.states + i, lower_bounds, position, mask)
        position += LANES
        record_work(scan.states.context, LANES * tile_format.column_count)
    return position


cdef inline int _filter_blocks(
    _DirectFilter* scan, Py_ssize_t start, Py_ssize_t stop, _Comparison comparison, bint is_transposed
) except -1 nogil:
    """`comparison` and `is_transposed` must be compile-time constants."""
    cdef const Matrix* matrix = &scan.storage.rows
    cdef Py_ssize_t block_rows = _TRANSPOSED_ROWS if is_transposed else LANES
    cdef Py_ssize_t i, row_count, upcoming_position, position = start, query_count = scan.query_count
    cdef Py_ssize_t prefetch_distance = max(block_rows, _MIN_PREFETCH_BYTES // matrix.row_bytes)
    # Each query prefetches its share of a later block, so that reading memory overlaps with the arithmetic.
    cdef Py_ssize_t query_prefetch_bytes = 0
    if scan.selection.matrix_rows == NULL and matrix.row_bytes >= _MIN_PREFETCHED_ROW_BYTES:
        query_prefetch_bytes = ceil_div(block_rows * matrix.row_bytes, query_count)
    cdef Py_ssize_t share_start, share_rows = ceil_div(block_rows, query_count), selected_share_count = 0
    if scan.selection.matrix_rows != NULL:
        selected_share_count = ceil_div(block_rows, share_rows)
        prefetch_distance = max(block_rows, <Py_ssize_t>(2 * LANES), get_prefetch_distance(matrix))
    cdef const char* prefetch_cursor
    cdef const char* prefetch_stop
    cdef const char* rows[LANES]
    cdef f32v lower_bounds
    cdef uint32_t mask
    # In a short scan so many tiles have a candidate that a branch on it would be mispredicted.
    cdef uint32_t is_short_scan = scan.selection.count < _SHORT_SCAN_CAPACITIES * scan.states.context.candidate_capacity
    cdef bint is_l2 = comparison == _SQUARED_DIFFERENCE
    cdef bint is_in_place = comparison != _CODE_PRODUCT and not is_transposed and query_count <= _MAX_IN_PLACE_QUERIES
    while position < stop:
        if is_in_place and matrix.type_code == b"f":
            position = _filter_in_place(scan, <const float**>rows, position, stop, is_l2)
        elif is_in_place and matrix.type_code == b"d":
            position = _filter_in_place(scan, <const double**>rows, position, stop, is_l2)
        row_count = min(stop - position, block_rows)
        if row_count == 0:
            break
        _load_block(scan, position, row_count)
        upcoming_position = _get_upcoming_position(scan, position + prefetch_distance)
        prefetch_cursor = prefetch_stop = get_row_pointer(matrix, min(upcoming_position, matrix.row_count))
        for i in range(query_count):
            if i < selected_share_count:
                share_start = position + prefetch_distance + i * share_rows
                _prefetch_selected_rows(scan, share_start, share_start + share_rows)
            prefetch_stop += query_prefetch_bytes
            while prefetch_cursor < prefetch_stop:
                prefetch_l2(prefetch_cursor)
                prefetch_cursor += CACHE_LINE_BYTES
            if is_transposed:
                _filter_transposed_block(scan, i, position, row_count, comparison)
            else:
                lower_bounds = _bound_tile(scan, i, comparison)
                mask = f_le(lower_bounds, f_broadcast(scan.states[i].threshold))
                if mask | is_short_scan:
                    _offer_rows(scan, scan.states + i, lower_bounds, position, mask)
        position += row_count
        record_work(scan.states.context, (query_count + LANES) * (scan.tile_format.column_count + LANES))
    return 0


cdef int _filter_rows(_DirectFilter* scan, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
    """Offer each query the rows of the selection, from `start` to `stop`, whose bounds are within its threshold."""
    scan.states.context.scanned_count += scan.query_count * (stop - start)
    if scan.comparison == _MAX_DIFFERENCE:
        return _filter_blocks(scan, start, stop, _MAX_DIFFERENCE, True)
    if scan.is_transposed:
        if scan.comparison == _CODE_PRODUCT:
            return _filter_blocks(scan, start, stop, _CODE_PRODUCT, True)
        if scan.comparison == _SQUARED_DIFFERENCE:
            return _filter_blocks(scan, start, stop, _SQUARED_DIFFERENCE, True)
        return _filter_blocks(scan, start, stop, _ABSOLUTE_DIFFERENCE, True)
    if scan.comparison == _CODE_PRODUCT:
        return _filter_blocks(scan, start, stop, _CODE_PRODUCT, False)
    if scan.comparison == _SQUARED_DIFFERENCE:
        return _filter_blocks(scan, start, stop, _SQUARED_DIFFERENCE, False)
    return _filter_blocks(scan, start, stop, _ABSOLUTE_DIFFERENCE, False)
