# Building one inverted list: choose its center and step, then quantize its rows into tiles.

cdef enum:
    _STEP_SAMPLE_SIZE = 32
    _MAX_QUANTIZE_BATCH_SIZE = 32  # at least TILE_ROWS, because a norm bucket is quantized in one batch
    # A center is estimated from a fixed number of rows plus a fraction of the list.
    _MIN_CENTER_SAMPLE_SIZE = 8
    _MAX_CENTER_SAMPLE_SIZE = 256
    _ROWS_PER_CENTER_SAMPLE = 24

cdef float _MIN_SAD_STEP = 2.0 ** -40
cdef float _MAX_SAD_RANGE_OVER_MEDIAN = 1.5


cdef float _choose_sad_step(
    const _QuantizedRows* rows, EmbeddedRowReader* reader, const int32_t* row_ids, Py_ssize_t row_count,
    const double* center, float* offsets,
) noexcept nogil:
    """Return a step whose grid covers most rows. Covering outliers too would coarsen the codes of all other rows."""
    cdef float magnitudes[_STEP_SAMPLE_SIZE + 2 * MAX_LANES]
    cdef float max_magnitude = 0
    cdef Py_ssize_t i, row_id
    for i in range(_STEP_SAMPLE_SIZE):
        row_id = row_ids[i * row_count // _STEP_SAMPLE_SIZE]
        magnitudes[i] = _subtract_center(rows, read_embedded_row(reader, row_id, row_id), center, offsets).max_magnitude
        max_magnitude = max(max_magnitude, magnitudes[i])
    cdef float median = select_approximate_kth(magnitudes, _STEP_SAMPLE_SIZE, _STEP_SAMPLE_SIZE // 2)
    cdef float grid_range = min(max_magnitude, _MAX_SAD_RANGE_OVER_MEDIAN * median)
    return max(grid_range / rows.max_code, _MIN_SAD_STEP)


cdef void _fit_list_quantizer(
    const _QuantizedRows* rows, Py_ssize_t list_index, EmbeddedRowReader* reader, const int32_t* row_ids,
    Py_ssize_t row_count, double* center_workspace,
) noexcept nogil:
    """Set the list's center and, for SAD, its quantization step."""
    cdef double* center = _get_list_center(rows, list_index)
    cdef Py_ssize_t sample_size = _MIN_CENTER_SAMPLE_SIZE + row_count // _ROWS_PER_CENTER_SAMPLE
    sample_size = min(sample_size, <Py_ssize_t>_MAX_CENTER_SAMPLE_SIZE)
    estimate_robust_center(reader, row_ids, row_count, sample_size, rows.dims, center_workspace, center)
    if rows.quantizer == _SAD:
        rows.lists[list_index].quantization_step = _choose_sad_step(
            rows, reader, row_ids, row_count, center, <float*>center_workspace
        )


cdef void _init_list_padding(const _QuantizedRows* rows, const _InvertedList* inverted_list) noexcept nogil:
    """Fill the list's last tile with padding rows, which have zero codes and an infinite lower bound."""
    cdef Py_ssize_t i, last_tile = inverted_list.first_tile + (inverted_list.row_count - 1) // TILE_ROWS
    cdef int zero_code = CODE_BIAS if rows.quantizer == _DOT else 0
    cdef Py_ssize_t block_bytes = rows.tiles_per_block * rows.word_count * _TILE_WORD_BYTES
    cdef float* corrections = _get_tile_corrections(rows, last_tile)
    memset(_get_tile_codes(rows, last_tile - last_tile % rows.tiles_per_block), zero_code, block_bytes)
    for i in range(TILE_ROWS):
        corrections[i] = 0
        corrections[TILE_ROWS + i] = INFINITY
        if rows.quantizer == _DOT:
            rows.row_norms[last_tile * TILE_ROWS + i] = 0


cdef inline void _extend_list_box(
    float* minimum, float* maximum, const float* offsets, Py_ssize_t dims, bint is_first_row
) noexcept nogil:
    cdef Py_ssize_t j
    for j from 0 <= j < dims by LANES:
        f_store(minimum + j, f_min(f_load(offsets + j), f_load(offsets + j if is_first_row else minimum + j)))
        f_store(maximum + j, f_max(f_load(offsets + j), f_load(offsets + j if is_first_row else maximum + j)))


cdef void _quantize_rows(
    const _QuantizedRows* rows, Py_ssize_t list_index, EmbeddedRowReader* reader, const int32_t* row_ids,
    Py_ssize_t start, Py_ssize_t count, float* offsets, uint8_t* codes,
) noexcept nogil:
    """Quantize `count` <= _MAX_QUANTIZE_BATCH_SIZE rows of a list from `row_ids[start]` on, and extend its bounds.

    `offsets` and `codes` are temporary memory; BITS keeps its pending lane in `codes` between calls. Each stage is a
    loop over all rows, because the stages of one short row form a dependency chain.
    """
    cdef _InvertedList* inverted_list = rows.lists + list_index
    cdef Py_ssize_t i, tile, row_in_tile, prefetch_row_id, stride = round_up_to_lanes(rows.dims)
    cdef Py_ssize_t prefetch_distance = get_prefetch_distance(&reader.rows)
    cdef Py_ssize_t code_stride = round_up_to_lanes(_get_query_code_bytes(rows))
    cdef const double* center = _get_list_center(rows, list_index)
    cdef float* box = NULL if rows.boxes == NULL else _get_list_box(rows, list_index)
    cdef const double* coordinates
    cdef _VectorStats stats[_MAX_QUANTIZE_BATCH_SIZE]
    for i in range(count):
        prefetch_row_id = row_ids[min(start + i + prefetch_distance, inverted_list.row_count - 1)]
        coordinates = read_embedded_row(reader, row_ids[start + i], prefetch_row_id)
        stats[i] = _subtract_center(rows, coordinates, center, offsets + i * stride)
        if box != NULL:
            _extend_list_box(box, box + stride, offsets + i * stride, rows.dims, start + i == 0)
        if rows.quantizer == _BITS:
            _transpose_row_bits(rows, inverted_list, coordinates, start + i, <uint32_t*>codes)

    cdef _QuantizationStats quantizations[_MAX_QUANTIZE_BATCH_SIZE]
    cdef float steps[_MAX_QUANTIZE_BATCH_SIZE]
    cdef float list_step = inverted_list.quantization_step
    if rows.quantizer == _DOT:
        for i in range(count):
            steps[i] = _rotate_and_choose_step(rows, offsets + i * stride, stats[i])
        if rows.norm_buckets != NULL:
            _share_quantization_step(steps, count)
        for i in range(count):
            quantizations[i] = _quantize_dot_vector(
                rows, offsets + i * stride, steps[i], CODE_BIAS, codes + i * code_stride
            )
    elif rows.quantizer == _SAD:
        for i in range(count):
            quantizations[i] = _quantize_vector(
                rows, offsets + i * stride, list_step, _SAD_CODE_BIAS, False, codes + i * code_stride
            )

    cdef float max_norm = inverted_list.max_norm, max_clipped_sum = inverted_list.max_clipped_sum
    cdef float max_error = inverted_list.max_quantization_error
    cdef float norm, clipped_sum, error, max_reduced_norm = 0
    cdef float* corrections
    for i in range(count):
        tile = inverted_list.first_tile + (start + i) // TILE_ROWS
        row_in_tile = (start + i) % TILE_ROWS
        corrections = _get_tile_corrections(rows, tile) + row_in_tile
        max_reduced_norm = max(max_reduced_norm, stats[i].reduced_norm)
        if rows.quantizer == _DOT:
            norm = _compute_norm_upper_bound(rows, stats[i].reduced_norm) / steps[i]
            rows.row_norms[tile * TILE_ROWS + row_in_tile] = norm
            max_norm = max(max_norm, norm)
            max_error = max(max_error, _compute_dot_error(rows, quantizations[i], norm))
            corrections[0] = steps[i]
            corrections[TILE_ROWS] = stats[i].reduced_norm * rows.round_down_factor
        elif rows.quantizer == _SAD:
            clipped_sum = quantizations[i].clipped_sum * list_step
            error = _compute_sad_error(rows, quantizations[i], stats[i], list_step)
            max_clipped_sum = max(max_clipped_sum, clipped_sum)
            max_error = max(max_error, error)
            corrections[0] = clipped_sum
            corrections[TILE_ROWS] = -error
        if rows.quantizer != _BITS:
            _interleave_codes(rows, codes + i * code_stride, _get_tile_codes(rows, tile), row_in_tile)
    if rows.norm_buckets != NULL:
        tile = inverted_list.first_tile + start // TILE_ROWS
        rows.norm_buckets[tile] = _make_norm_bucket(rows, tile, count)
    inverted_list.list_radius = max(inverted_list.list_radius, _compute_norm_upper_bound(rows, max_reduced_norm))
    inverted_list.max_norm = max_norm
    inverted_list.max_clipped_sum = max_clipped_sum
    inverted_list.max_quantization_error = max_error
