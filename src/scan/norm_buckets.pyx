# Norm buckets, as in LEMP (Teflioudi, Gemulla and Mykytiuk), for the DOT quantizer. If a list's rows are sorted by
# their distance from the center, the rows of a tile have nearly equal norms and can share one quantization step.
# A row's bounds decrease with its integer total and increase with its row offset, rounding included. So the largest
# total in a tile gives both
#
#   a lower bound for all its rows, with the smallest row offset, and
#   an upper bound for the row that has this total, with the largest row offset.
#
# The bounds hold for any order of rows. Sorting only makes them tight.

cdef enum:
    _MAX_SORTED_ROWS = 1 << 14  # in one list: a row's index must fit in the low bits of its sort key
    _MAX_STEP_GROWTH = 4  # the largest factor by which sharing may increase a row's quantization step

MAX_NORM_SORTED_LIST_ROWS = _MAX_SORTED_ROWS


cdef inline void _share_quantization_step(float* steps, Py_ssize_t count) noexcept nogil:
    """Set all steps to the largest, unless that is too coarse for some row."""
    cdef float min_step = steps[0], max_step = steps[0]
    cdef Py_ssize_t i
    for i in range(count):
        min_step = min(min_step, steps[i])
        max_step = max(max_step, steps[i])
    if max_step <= _MAX_STEP_GROWTH * min_step:
        for i in range(count):
            steps[i] = max_step


cdef inline _NormBucket _make_norm_bucket(
    const _QuantizedRows* rows, Py_ssize_t tile, Py_ssize_t row_count
) noexcept nogil:
    cdef const float* steps = _get_tile_corrections(rows, tile)
    cdef const float* row_offsets = steps + TILE_ROWS
    cdef const float* row_norms = rows.row_norms + tile * TILE_ROWS
    cdef _NormBucket bucket
    cdef Py_ssize_t i
    cdef bint has_shared_step = True
    bucket.quantization_step = steps[0]
    bucket.min_row_offset = INFINITY
    # The largest total could be that of a padding row, so a partial tile gives no upper bound.
    bucket.max_row_offset = 0 if row_count == TILE_ROWS else INFINITY
    bucket.max_norm = 0
    for i in range(row_count):
        has_shared_step &= steps[i] == steps[0]
        bucket.min_row_offset = min(bucket.min_row_offset, row_offsets[i])
        bucket.max_row_offset = max(bucket.max_row_offset, row_offsets[i])
        bucket.max_norm = max(bucket.max_norm, row_norms[i])
    bucket.norm_lower_bound = sqrtf(bucket.min_row_offset) * rows.round_down_factor
    if not has_shared_step:  # totals in different units give neither bound
        bucket.quantization_step = 0
        bucket.min_row_offset = -INFINITY
        bucket.max_row_offset = INFINITY
        bucket.max_norm = 0
    return bucket


cdef int _sort_rows_by_norm(
    const _QuantizedRows* rows, EmbeddedRowReader* reader, int32_t* row_ids, Py_ssize_t row_count, float* offsets,
    Scratch scratch,
) except -1 nogil:
    """Sort `row_ids` by approximate distance from the shared center. `offsets` is temporary memory for one row.

    A sort key is the leading bits of the squared norm, followed by the row's index in `row_ids`.
    """
    cdef Py_ssize_t i, prefetch_distance = get_prefetch_distance(&reader.rows)
    cdef Py_ssize_t capacity = get_sort_key_capacity(row_count)
    cdef uint32_t* keys = <uint32_t*>scratch.allocate(3 * capacity * sizeof(uint32_t))
    cdef uint32_t* temp_keys = keys + capacity
    cdef uint32_t* sorted_keys = keys + 2 * capacity
    cdef const double* coordinates
    cdef uint32_t norm_bits
    for i in range(row_count):
        coordinates = read_embedded_row(reader, row_ids[i], row_ids[min(i + prefetch_distance, row_count - 1)])
        norm_bits = float_to_bits(_subtract_center(rows, coordinates, rows.centers, offsets).reduced_norm)
        keys[i] = SORT_KEY_BIAS + (((norm_bits >> 1) & -_MAX_SORTED_ROWS) | i)
    sort_keys(keys, row_count, temp_keys, sorted_keys)

    cdef int32_t* unsorted_row_ids = <int32_t*>keys
    memcpy(unsorted_row_ids, row_ids, row_count * sizeof(int32_t))
    for i in range(row_count):
        row_ids[i] = unsorted_row_ids[sorted_keys[i] % _MAX_SORTED_ROWS]
    return 0


cdef inline void _interleave_initial_sums(
    const _QuantizedRows* rows, const uint8_t* query_codes, uint8_t* packet_codes, Py_ssize_t query_in_packet
) noexcept nogil:
    """Copy a query's initial sums (dot_product.pyx) to its lane. They follow the packet's codes, run by run."""
    cdef const uint32_t* source = <const uint32_t*>(query_codes + rows.word_count * _CODE_WORD_BYTES)
    cdef uint32_t* target = <uint32_t*>(packet_codes + rows.word_count * _TILE_WORD_BYTES)
    cdef Py_ssize_t run
    for run in range(_get_initial_sum_count(rows)):
        target[run * TILE_ROWS + query_in_packet] = source[run]


cdef inline void _add_packet_half_word(
    i32v* sums, const uint8_t* row_codes, const uint8_t* packet_codes, Py_ssize_t offset
) noexcept nogil:
    """Add the products of four codes of TILE_QUERIES rows with those of a packet. `offset` counts bytes in a tile."""
    cdef i32v query_codes[TILE_VECTORS]
    cdef i32v row_half_word
    cdef Py_ssize_t r, v, i
    for v in range(TILE_VECTORS):
        query_codes[v] = i_load(packet_codes + offset + v * _WORD_GROUP_BYTES)
    for r in range(TILE_QUERIES):
        row_half_word = i_broadcast(read32(row_codes + offset + r * _HALF_WORD_BYTES))
        for v in range(TILE_VECTORS):
            i = r * TILE_VECTORS + v
            sums[i] = i_half_dot(sums[i], row_half_word, query_codes[v])


cdef inline void _add_packet_word(
    i32v* sums, const uint8_t* row_codes, const uint8_t* packet_codes, Py_ssize_t offset
) noexcept nogil:
    """The same for eight codes."""
    cdef i32v query_first[TILE_VECTORS]
    cdef i32v query_second[TILE_VECTORS]
    cdef i32v row_first, row_second
    cdef Py_ssize_t r, v, i
    for v in range(TILE_VECTORS):
        query_first[v] = i_load(packet_codes + offset + v * _WORD_GROUP_BYTES)
        query_second[v] = i_load(packet_codes + offset + v * _WORD_GROUP_BYTES + _CODE_VECTOR_BYTES)
    for r in range(TILE_QUERIES):
        row_first = i_broadcast(read32(row_codes + offset + r * _HALF_WORD_BYTES))
        row_second = i_broadcast(read32(row_codes + offset + r * _HALF_WORD_BYTES + _CODE_VECTOR_BYTES))
        for v in range(TILE_VECTORS):
            i = r * TILE_VECTORS + v
            sums[i] = i_dot(sums[i], row_first, row_second, query_first[v], query_second[v])


cdef inline void _run_packet_microkernel(
    const _QuantizedRows* rows, bint is_one_run, const uint8_t* packet_codes, Py_ssize_t start_tile,
    Py_ssize_t tile_count, uint32_t* max_totals,
) noexcept nogil:
    """This is _run_scan_microkernel transposed: queries are in the lanes, and TILE_QUERIES rows are broadcast.

    `is_one_run` must be a compile-time constant. With it, no total outlives a run, and so none is spilled.
    """
    cdef i32v totals[TILE_QUERIES * TILE_VECTORS]
    cdef i32v sums[TILE_QUERIES * TILE_VECTORS]
    cdef i32v tile_maxima[TILE_VECTORS]
    cdef i32v pair_maximum
    cdef Py_ssize_t tile, start_row, offset, stop_offset, i, v, tile_bytes = rows.word_count * _TILE_WORD_BYTES
    # Without a rotation, the codes after `dims` are 0, and the second half of the last word may be skipped.
    cdef bint ends_with_half_word = (
        rows.random_signs == NULL and rows.dims <= _CODE_WORD_BYTES * rows.word_count - _HALF_WORD_BYTES
    )
    cdef Py_ssize_t full_word_bytes = tile_bytes - _TILE_WORD_BYTES if ends_with_half_word else tile_bytes
    cdef const uint8_t* codes = _get_tile_codes(rows, start_tile)
    cdef const uint8_t* row_codes
    cdef const uint32_t* initial_sums
    cdef uint32_t min_int32_bits = 0x80000000U
    for tile in range(tile_count):
        for v in range(TILE_VECTORS):
            tile_maxima[v] = i_broadcast(min_int32_bits)
        for start_row from 0 <= start_row < TILE_ROWS by TILE_QUERIES:
            row_codes = codes + tile * tile_bytes + _get_dot_code_offset(start_row)
            initial_sums = <const uint32_t*>(packet_codes + tile_bytes)
            for i in range(TILE_QUERIES * TILE_VECTORS):
                totals[i] = i_broadcast(0)
            offset = 0
            while True:
                stop_offset = tile_bytes if is_one_run else min(offset + _RUN_WORDS * _TILE_WORD_BYTES, tile_bytes)
                for i in range(TILE_QUERIES * TILE_VECTORS):
                    sums[i] = _start_run(totals[i], i_load(initial_sums + i % TILE_VECTORS * LANES))
                while offset < min(stop_offset, full_word_bytes):
                    _add_packet_word(sums, row_codes, packet_codes, offset)
                    offset += _TILE_WORD_BYTES
                if offset < stop_offset:
                    _add_packet_half_word(sums, row_codes, packet_codes, offset)
                for i in range(TILE_QUERIES * TILE_VECTORS):
                    totals[i] = _finish_run(totals[i], sums[i])
                initial_sums += TILE_ROWS
                if stop_offset == tile_bytes:
                    break
            for v in range(TILE_VECTORS):
                for i from v <= i < TILE_QUERIES * TILE_VECTORS by 2 * TILE_VECTORS:
                    pair_maximum = i_max(totals[i], totals[i + TILE_VECTORS])
                    tile_maxima[v] = i_max(tile_maxima[v], pair_maximum)
        for v in range(TILE_VECTORS):
            i_store(max_totals + tile * TILE_ROWS + v * LANES, tile_maxima[v])


cdef void _compute_max_totals(
    const _QuantizedRows* rows, const uint8_t* packet_codes, Py_ssize_t start_tile, Py_ssize_t tile_count,
    uint32_t* max_totals,
) noexcept nogil:
    """Write the largest integer total in each of `tile_count` tiles, for each of the TILE_ROWS queries of a packet."""
    if _get_initial_sum_count(rows) <= 1:
        _run_packet_microkernel(rows, True, packet_codes, start_tile, tile_count, max_totals)
    else:
        _run_packet_microkernel(rows, False, packet_codes, start_tile, tile_count, max_totals)
