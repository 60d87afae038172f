# Under a selective mask, a group of queries scans a temporary copy of the codes of a list's allowed rows. Nothing is
# quantized again and no stored row is copied, so a mask that is used once needs no index of its own.

cdef enum:
    _MIN_GATHER_QUERY_WORDS = 64  # queries times code words; with fewer, reading the mask costs much of a row's scan
    _MASK_SAMPLE_SIZE = 32
    _GATHER_PREFETCH_DISTANCE = 4  # rows


cdef bint _should_gather_allowed_rows(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, const QueryState* state, Py_ssize_t query_count
) noexcept nogil:
    """Return whether the filter is only a mask, and a sample shows that it rejects enough rows to repay a gather."""
    cdef const RowConditions* conditions = state.collector.row_filter.conditions
    cdef const RowStorage* storage = state.context.storage
    if conditions == NULL or conditions.mask == NULL or conditions.key_count or storage.duplicate_offsets != NULL:
        return False
    if rows.quantizer == _BITS or query_count * rows.word_count < _MIN_GATHER_QUERY_WORDS:
        return False
    cdef const int32_t* row_ids = storage.row_ids + inverted_list.start_position
    cdef Py_ssize_t i, allowed_count = 0
    for i in range(_MASK_SAMPLE_SIZE):
        allowed_count += conditions.mask[row_ids[i * inverted_list.row_count // _MASK_SAMPLE_SIZE]] != 0
    # The gather moves one lane at a time, so it costs a row about as much as 2 * LANES queries do.
    return allowed_count * (query_count + 2 * LANES) < _MASK_SAMPLE_SIZE * query_count


cdef void _gather_quantized_rows(
    const _QuantizedRows* source, Py_ssize_t position_of_tile_zero, const int32_t* positions, Py_ssize_t count,
    const _QuantizedRows* target,
) noexcept nogil:
    """DOT, SAD: copy the codes, corrections and norms of the rows at `positions` to the first rows of `target`."""
    cdef Py_ssize_t i, row, prefetch_index, word_count = source.word_count
    cdef Py_ssize_t second_half_offset = _get_second_half_offset(source)
    cdef const uint8_t* source_codes
    cdef const uint8_t* prefetch_codes
    cdef const float* source_corrections
    cdef uint8_t* target_codes
    cdef float* target_corrections
    for i in range(count):
        row = positions[i] - position_of_tile_zero
        prefetch_index = min(i + _GATHER_PREFETCH_DISTANCE, count - 1)
        prefetch_codes = _get_row_codes(source, positions[prefetch_index] - position_of_tile_zero)
        source_codes = _get_row_codes(source, row)
        target_codes = _get_row_codes(target, i)
        for _ in range(word_count):
            prefetch(prefetch_codes)
            memcpy(target_codes, source_codes, _HALF_WORD_BYTES)
            memcpy(target_codes + second_half_offset, source_codes + second_half_offset, _HALF_WORD_BYTES)
            prefetch_codes += _TILE_WORD_BYTES
            source_codes += _TILE_WORD_BYTES
            target_codes += _TILE_WORD_BYTES
        source_corrections = _get_tile_corrections(source, row // TILE_ROWS) + row % TILE_ROWS
        target_corrections = _get_tile_corrections(target, i // TILE_ROWS) + i % TILE_ROWS
        target_corrections[0] = source_corrections[0]
        target_corrections[TILE_ROWS] = source_corrections[TILE_ROWS]
        if source.quantizer == _DOT:
            target.row_norms[i] = source.row_norms[row]
