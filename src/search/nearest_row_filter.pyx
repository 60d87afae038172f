# The filter for the nearest of a few rows, such as cluster centers. It bounds the distance to every row, so tightly
# that the row with the smallest bound is almost always the only candidate.
#
# A packet of TILE_ROWS queries has one query in each lane, and keeps the smallest bound in each block of LANES rows.
# A block that passes for a query is then bounded again, with one row in each lane.
#
# A vector is a sequence of 32-bit words. With few coordinates each word is a float32 coordinate, and differences are
# squared. Otherwise it holds two 16-bit codes, whose dot product takes half as many instructions. All rows then share
# one step, and so do the queries of a packet, so that a row's squared norm is an integer too.

cdef enum:
    _MAX_FLOAT32_DIMS = 4
    # The embedding scales a typical row to about 1. If another is far longer, the shared step is coarse.
    _MIN_OUTLIER_NORM = 12
    _MAX_FLOAT32_DIMS_WITH_OUTLIERS = 12
    _MAX_NEAREST_ROWS = 2048  # with more, an index is faster; a sum of block tags must also be exact in float32
    _NEAREST_STEP_ROWS = 4  # rows in registers at a time; it divides LANES

cdef float _MIN_CODE_RANGE = 1e-10  # so that the product of two steps is a normal float32

cdef struct _NearestRowTable:
    Py_ssize_t row_count, block_count, dims, word_count
    bint has_int16_codes
    uint32_t* words  # indexed by block, word and row
    # With 16-bit codes:
    float* squared_norms
    float max_norm, step
    float code_error  # at least |x - x'|, in steps
    float rounding_ratio  # float32 errors, as a fraction of the squared norms

cdef struct _NearestRowPacket:
    float squared_norms[TILE_ROWS]
    float cutoffs[TILE_ROWS]  # the largest bound that the nearest row, or a row tied with it, can have
    float block_tags[TILE_ROWS]  # the sum of _MAX_NEAREST_ROWS + block, over the blocks within the cutoff
    uint32_t* words  # indexed by word and query
    const uint32_t* query_words  # the same, indexed by query and word
    float* block_minima  # indexed by block and query
    # With 16-bit codes:
    float step
    float scale  # from an integer total to a bound
    uint32_t* initial_totals  # for each row: its squared norm, less its error terms, over `scale`

# A pointer keeps the kernels from being inlined into their caller, where the compiler spills their accumulators.
ctypedef void (*_BlockMinimaFunction)(const _NearestRowTable*, _NearestRowPacket*) noexcept nogil


cdef inline Py_ssize_t _get_offset_stride(Py_ssize_t dims) noexcept nogil:
    """Return the floats that the offsets of one vector take, with the padding that quantize_to_int16 reads."""
    return round_up_to_lanes(dims) + MAX_LANES


cdef inline const uint32_t* _encode_vectors(
    const _NearestRowTable* table, float* offsets, Py_ssize_t count, float step, uint32_t* words
) noexcept nogil:
    """Write the words of `count` vectors, indexed by word and vector. `offsets` comes from _allocate_offsets.

    Return the same words laid out as `offsets` is.
    """
    cdef Py_ssize_t i, word, word_count = table.word_count, stride = _get_offset_stride(table.dims)
    cdef const uint32_t* source = <uint32_t*>offsets
    cdef uint32_t* code_pairs = <uint32_t*>offsets + count * stride
    if table.has_int16_codes:
        source = code_pairs
        for i in range(count):
            quantize_to_int16(offsets + i * stride, step, word_count, code_pairs + i * stride)
    for word in range(word_count):
        for i in range(count):
            words[word * count + i] = source[i * stride + word]
    return source


cdef float* _allocate_offsets(Py_ssize_t dims, Py_ssize_t count, Scratch scratch) except NULL:
    """Allocate the offsets of `count` vectors, followed by the temporary memory of _encode_vectors."""
    return <float*>scratch.allocate_zeros(2 * count * _get_offset_stride(dims) * sizeof(float))


cdef _NearestRowTable _create_nearest_row_table(
    EmbeddedRowReader* reader, Py_ssize_t row_count, Scratch scratch
) except *:
    """The last block is padded with copies of the last row."""
    cdef _NearestRowTable table
    cdef Py_ssize_t block, i, row, dims = reader.embedding.dims, stride = _get_offset_stride(dims)
    table.row_count = row_count
    table.block_count = ceil_div(row_count, LANES)
    table.dims = dims
    table.words = <uint32_t*>scratch.allocate(table.block_count * LANES * dims * sizeof(uint32_t))
    table.squared_norms = <float*>scratch.allocate_zeros(table.block_count * LANES * sizeof(float))
    table.rounding_ratio = (dims // LANES + 64) * 2.0 ** -22
    table.code_error = get_int16_error(dims) * (1 + table.rounding_ratio)
    cdef float* offsets = _allocate_offsets(dims, LANES, scratch)
    cdef float max_squared_norm = 0
    cdef bint has_outliers
    with nogil:
        if dims > _MAX_FLOAT32_DIMS:
            for row in range(row_count):
                read_float32_rows(reader, NULL, row_count, row, 1, dims, offsets)
                table.squared_norms[row] = sum_float_squares(offsets, dims)
                max_squared_norm = max(max_squared_norm, table.squared_norms[row])
        table.max_norm = max(sqrtf(max_squared_norm), _MIN_CODE_RANGE)
        table.step = table.max_norm / INT16_CODE_NORM
        has_outliers = table.max_norm >= _MIN_OUTLIER_NORM
        table.has_int16_codes = dims > (_MAX_FLOAT32_DIMS_WITH_OUTLIERS if has_outliers else _MAX_FLOAT32_DIMS)
        table.word_count = ceil_div(dims, 2) if table.has_int16_codes else dims
        for block in range(table.block_count):
            for i in range(LANES):
                row = min(block * LANES + i, row_count - 1)
                read_float32_rows(reader, NULL, row_count, row, 1, dims, offsets + i * stride)
                table.squared_norms[block * LANES + i] = table.squared_norms[row]
            _encode_vectors(&table, offsets, LANES, table.step, table.words + block * LANES * table.word_count)
    return table


cdef _NearestRowPacket* _create_nearest_row_packet(const _NearestRowTable* table, Scratch scratch) except NULL:
    cdef _NearestRowPacket* packet = <_NearestRowPacket*>scratch.allocate_zeros(sizeof(_NearestRowPacket))
    packet.words = <uint32_t*>scratch.allocate(table.word_count * TILE_ROWS * sizeof(uint32_t))
    packet.block_minima = <float*>scratch.allocate(table.block_count * TILE_ROWS * sizeof(float))
    packet.initial_totals = <uint32_t*>scratch.allocate(table.block_count * LANES * sizeof(uint32_t))
    return packet


cdef inline void _choose_packet_step(const _NearestRowTable* table, _NearestRowPacket* packet) noexcept nogil:
    """Choose a step that covers the rows too, which keeps the totals within 31 bits and seldom changes."""
    cdef f32v squared_norms = f_load(packet.squared_norms)
    cdef Py_ssize_t i
    for i in range(1, TILE_VECTORS):
        squared_norms = f_max(squared_norms, f_load(packet.squared_norms + i * LANES))
    cdef float step = max(sqrtf(f_reduce_max(squared_norms)), table.max_norm) / INT16_CODE_NORM
    if step == packet.step:
        return
    packet.step = step
    packet.scale = -2 * step * table.step
    cdef f32v offsets, inverse_scale = f_broadcast(1 / packet.scale)
    for i from 0 <= i < table.row_count by LANES:
        squared_norms = f_load(table.squared_norms + i)
        offsets = f_sub(squared_norms, _bound_row_errors(table, packet, f_sqrt(squared_norms)))
        i_store(packet.initial_totals + i, f_round(f_mul(offsets, inverse_scale)))


cdef inline f32v _bound_row_errors(
    const _NearestRowTable* table, const _NearestRowPacket* packet, f32v row_norms
) noexcept nogil:
    """Return the part of a bound's error that grows with the row: 2 |q - q'| |x|, and the rounding of |x|**2."""
    cdef f32v query_error = f_broadcast(2 * table.code_error * packet.step)
    return f_mul(row_norms, f_fma(row_norms, f_broadcast(table.rounding_ratio), query_error))


cdef inline f32v _add_squared_difference(f32v total, i32v first_word, i32v second_word) noexcept nogil:
    return f_accumulate(total, f_sub(f_from_bits(first_word), f_from_bits(second_word)), True)


cdef inline void _compute_block_minima(
    const _NearestRowTable* table, _NearestRowPacket* packet, bint has_int16_codes, Py_ssize_t word_count
) noexcept nogil:
    """`has_int16_codes` must be a compile-time constant."""
    cdef i32v totals[_NEAREST_STEP_ROWS][TILE_VECTORS]
    cdef f32v sums[_NEAREST_STEP_ROWS][TILE_VECTORS]
    cdef i32v max_totals[TILE_VECTORS]
    cdef f32v minima[TILE_VECTORS]
    cdef i32v query_words[TILE_VECTORS]
    cdef i32v row_word
    cdef f32v scale = f_broadcast(packet.scale)
    cdef const uint32_t* packet_words = packet.words
    cdef const uint32_t* block_words = table.words
    cdef const uint32_t* initial_totals = packet.initial_totals
    cdef float* block_minima = packet.block_minima
    cdef Py_ssize_t block, start, word, r, v
    for block in range(table.block_count):
        for start from 0 <= start < LANES by _NEAREST_STEP_ROWS:
            for r in range(_NEAREST_STEP_ROWS):
                for v in range(TILE_VECTORS):
                    totals[r][v] = i_broadcast(initial_totals[block * LANES + start + r] if has_int16_codes else 0)
                    sums[r][v] = f_broadcast(0)
            for word in range(word_count):
                for v in range(TILE_VECTORS):
                    query_words[v] = i_load(packet_words + word * TILE_ROWS + v * LANES)
                for r in range(_NEAREST_STEP_ROWS):
                    row_word = i_broadcast(block_words[word * LANES + start + r])
                    for v in range(TILE_VECTORS):
                        if has_int16_codes:
                            totals[r][v] = i_dot_int16(totals[r][v], row_word, query_words[v])
                        else:
                            sums[r][v] = _add_squared_difference(sums[r][v], row_word, query_words[v])
            for r in range(_NEAREST_STEP_ROWS):
                for v in range(TILE_VECTORS):
                    max_totals[v] = i_max(max_totals[v], totals[r][v]) if start + r else totals[r][v]
                    minima[v] = f_min(minima[v], sums[r][v]) if start + r else sums[r][v]
        for v in range(TILE_VECTORS):
            if has_int16_codes:
                minima[v] = f_mul(i_to_float(max_totals[v]), scale)
            f_store(block_minima + block * TILE_ROWS + v * LANES, minima[v])
        block_words += word_count * LANES


cdef void _compute_int16_minima(const _NearestRowTable* table, _NearestRowPacket* packet) noexcept nogil:
    if table.word_count == 3:  # a constant count unrolls the loop
        _compute_block_minima(table, packet, True, 3)
    elif table.word_count == 4:
        _compute_block_minima(table, packet, True, 4)
    else:
        _compute_block_minima(table, packet, True, table.word_count)


cdef void _compute_float32_minima(const _NearestRowTable* table, _NearestRowPacket* packet) noexcept nogil:
    if table.word_count == 1:
        _compute_block_minima(table, packet, False, 1)
    elif table.word_count == 2:
        _compute_block_minima(table, packet, False, 2)
    elif table.word_count == 3:
        _compute_block_minima(table, packet, False, 3)
    elif table.word_count == 4:
        _compute_block_minima(table, packet, False, 4)
    else:
        _compute_block_minima(table, packet, False, table.word_count)


cdef inline f32v _compute_cutoffs(
    const _NearestRowTable* table, const _NearestRowPacket* packet, f32v minima, f32v squared_norms,
    float distance_error, float tolerance,
) noexcept nogil:
    """Apply update_threshold_from_upper_bound to the row of each lane's minimum, and convert back to a bound."""
    cdef f32v norms, row_norms, row_errors
    cdef f32v omitted = f_broadcast(0)  # the part of a reduced distance that is not in the bounds
    cdef f32v query_errors = f_mul(squared_norms, f_broadcast(get_frame_error_ratio(True)))
    cdef f32v upper_bounds = f_add(minima, query_errors)
    cdef float row_code_error = table.code_error * table.step
    if table.has_int16_codes:
        omitted = squared_norms
        norms = f_sqrt(squared_norms)
        # 2 |q'| |x - x'|, the rounding of an initial total, and that of |q|**2.
        query_errors = f_mul(f_add(norms, f_broadcast(table.code_error * packet.step)), f_broadcast(2 * row_code_error))
        query_errors = f_sub(query_errors, f_broadcast(packet.scale))
        query_errors = f_fma(squared_norms, f_broadcast(table.rounding_ratio), query_errors)
        upper_bounds = f_add(f_add(minima, omitted), query_errors)
        # That row's norm is at most the largest, which gives a first bound on d, and then at most |q| + d.
        row_errors = _bound_row_errors(table, packet, f_broadcast(table.max_norm))
        row_norms = f_add(norms, f_sqrt(f_abs(f_fma(row_errors, f_broadcast(2), upper_bounds))))
        row_errors = f_min(row_errors, _bound_row_errors(table, packet, row_norms))
        upper_bounds = f_fma(row_errors, f_broadcast(2), upper_bounds)
    cdef f32v thresholds = f_mul(f_add(upper_bounds, f_broadcast(distance_error)), f_broadcast(tolerance))
    return f_add(f_sub(thresholds, omitted), query_errors)


cdef inline void _select_blocks(
    const _NearestRowTable* table, _NearestRowPacket* packet, float distance_error, float tolerance
) noexcept nogil:
    """Set `cutoffs` and `block_tags` from `block_minima`."""
    cdef f32v minima[TILE_VECTORS]
    cdef f32v cutoffs[TILE_VECTORS]
    cdef f32v tags[TILE_VECTORS]
    cdef f32v tag = f_broadcast(_MAX_NEAREST_ROWS), zero = f_broadcast(0)
    cdef const float* block_minima = packet.block_minima
    cdef Py_ssize_t i, v, stop = table.block_count * TILE_ROWS
    for v in range(TILE_VECTORS):
        minima[v] = f_load(block_minima + v * LANES)
    for i from TILE_ROWS <= i < stop by TILE_ROWS:
        for v in range(TILE_VECTORS):
            minima[v] = f_min(minima[v], f_load(block_minima + i + v * LANES))
    for v in range(TILE_VECTORS):
        cutoffs[v] = _compute_cutoffs(
            table, packet, minima[v], f_load(packet.squared_norms + v * LANES), distance_error, tolerance
        )
        tags[v] = zero
    for i from 0 <= i < stop by TILE_ROWS:
        for v in range(TILE_VECTORS):
            tags[v] = f_add(tags[v], f_select_le(f_load(block_minima + i + v * LANES), cutoffs[v], tag, zero))
        tag = f_add(tag, f_broadcast(1))
    for v in range(TILE_VECTORS):
        f_store(packet.cutoffs + v * LANES, cutoffs[v])
        f_store(packet.block_tags + v * LANES, tags[v])


cdef inline uint32_t _filter_block_rows(
    const _NearestRowTable* table, const _NearestRowPacket* packet, Py_ssize_t lane, Py_ssize_t block
) noexcept nogil:
    """Return the mask of the block's rows that are within the cutoff of the query in `lane`."""
    cdef const uint32_t* row_words = table.words + block * LANES * table.word_count
    cdef const uint32_t* query_words = packet.query_words + lane * _get_offset_stride(table.dims)
    cdef f32v bounds = f_broadcast(0)
    cdef i32v totals
    cdef Py_ssize_t word
    if table.has_int16_codes:
        totals = i_load(packet.initial_totals + block * LANES)
        for word in range(table.word_count):
            totals = i_dot_int16(totals, i_load(row_words + word * LANES), i_broadcast(query_words[word]))
        bounds = f_mul(i_to_float(totals), f_broadcast(packet.scale))
    else:
        for word in range(table.word_count):
            bounds = _add_squared_difference(bounds, i_load(row_words + word * LANES), i_broadcast(query_words[word]))
    return f_le(bounds, f_broadcast(packet.cutoffs[lane])) & make_prefix_mask(table.row_count - block * LANES)
