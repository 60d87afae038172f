# Conversion of LANES rows, or queries, to the forms that the filter compares: float32 offsets from a center, or their
# directions as 16-bit codes. A word is 32 bits: one offset, or two codes.

cdef enum:
    _TRANSPOSED_TILE_COUNT = 8
    _TRANSPOSED_ROWS = _TRANSPOSED_TILE_COUNT * LANES
    _CODE_NORM = 32000  # the L2 norm of a vector of codes; a dot product of two is below 2**31

# A vector with a larger squared norm may overflow in float32, and one with a smaller may have lost terms to underflow.
cdef float _MAX_TILE_SQUARED_NORM = 1e30
cdef float _MIN_TILE_SQUARED_NORM = 1e-24

cdef struct _TileFormat:
    Py_ssize_t column_count
    Py_ssize_t stride  # in words, from one row of a tile to the next; it leaves a vector of zeros after each row
    const double* center
    const float* float_center  # equal to `center` if the rows are float32


cdef inline f32v _load_offsets(
    const _TileFormat* tile_format, const cython.floating* row, Py_ssize_t column
) noexcept nogil:
    if cython.floating is float:
        return f_sub(f_load(row + column), f_load(tile_format.float_center + column))
    else:
        return f_load_offset(row + column, tile_format.center + column)


cdef inline f32v _mask_tail(const _TileFormat* tile_format, f32v values) noexcept nogil:
    """Set the lanes of a row's last vector that are past its end to zero."""
    cdef f32v last_lane = f_broadcast((tile_format.column_count - 1) & (LANES - 1))
    return f_select_le(i_to_float(i_load(LANE_INDICES)), last_lane, values, f_broadcast(0))


cdef inline f32v _write_offsets(_TileFormat tile_format, const cython.floating** rows, float* tile) noexcept nogil:
    """Write the offsets of LANES rows, and return their squared norms. Reads each row in whole vectors."""
    cdef Py_ssize_t i, j, tail_start = (tile_format.column_count - 1) & -LANES
    cdef f32v offsets
    cdef f32v totals[LANES]
    for i in range(LANES):
        offsets = _mask_tail(&tile_format, _load_offsets(&tile_format, rows[i], tail_start))
        f_store(tile + i * tile_format.stride + tail_start, offsets)
        totals[i] = f_mul(offsets, offsets)
    for j from 0 <= j < tail_start by LANES:
        for i in range(LANES):
            offsets = _load_offsets(&tile_format, rows[i], j)
            f_store(tile + i * tile_format.stride + j, offsets)
            totals[i] = f_fma(offsets, offsets, totals[i])
    return f_reduce_add_each(totals)


cdef inline f32v _sum_differences_in_place(
    _TileFormat tile_format, const cython.floating** rows, const float* query_offsets, bint is_l2
) noexcept nogil:
    """Return the reduced distances from a query to LANES rows, whose offsets are not stored."""
    cdef Py_ssize_t i, j, tail_start = (tile_format.column_count - 1) & -LANES
    cdef f32v differences
    cdef f32v totals[LANES]
    for i in range(LANES):
        totals[i] = f_broadcast(0)
    for j from 0 <= j < tail_start by LANES:
        for i in range(LANES):
            differences = f_sub(_load_offsets(&tile_format, rows[i], j), f_load(query_offsets + j))
            totals[i] = f_accumulate(totals[i], differences, is_l2)
    for i in range(LANES):
        differences = f_sub(_load_offsets(&tile_format, rows[i], tail_start), f_load(query_offsets + tail_start))
        totals[i] = f_accumulate(totals[i], _mask_tail(&tile_format, differences), is_l2)
    return f_reduce_add_each(totals)


cdef inline bint _write_transposed_offsets(
    _TileFormat tile_format, const cython.floating* rows, Py_ssize_t row_count, float* columns
) noexcept nogil:
    """Write the offsets of up to _TRANSPOSED_ROWS consecutive rows by column. Return whether none is too large."""
    cdef Py_ssize_t i, j, start, column_count = tile_format.column_count
    cdef const cython.floating* values
    cdef cython.floating center
    cdef f32v offsets, total = f_broadcast(0)
    for j in range(column_count):
        center = <cython.floating>tile_format.center[j]
        values = rows + j
        for start from 0 <= start <= row_count - LANES by LANES:
            for i in range(LANES):
                columns[j * _TRANSPOSED_ROWS + start + i] = <float>(values[i * column_count] - center)
            values += LANES * column_count
        for i in range(row_count & -LANES, row_count):
            columns[j * _TRANSPOSED_ROWS + i] = <float>(rows[i * column_count + j] - center)
    for i from 0 <= i < column_count * _TRANSPOSED_ROWS by 2 * LANES:
        offsets = f_add(f_abs(f_load(columns + i)), f_abs(f_load(columns + i + LANES)))
        total = f_add(total, offsets)
    for i in range(row_count, _TRANSPOSED_ROWS):
        columns[i] = INFINITY
    return f_le(f_mul(total, total), f_broadcast(_MAX_TILE_SQUARED_NORM)) == make_prefix_mask(LANES)


cdef inline Py_ssize_t _count_overreadable_rows(const Matrix* matrix) noexcept nogil:
    """Return the number of leading rows that at least MAX_LANES more values of the matrix follow."""
    return max(matrix.row_count - ceil_div(MAX_LANES, matrix.column_count), 0)


cdef inline void _clear_tile_row(const _TileFormat* tile_format, float* tile, Py_ssize_t lane) noexcept nogil:
    memset(tile + lane * tile_format.stride, 0, tile_format.column_count * sizeof(float))


cdef inline f32v _get_clamped_norms(f32v squared_norms) noexcept nogil:
    """Return the norms by which codes are scaled. NaN gives the maximum."""
    cdef f32v maximum = f_broadcast(_MAX_TILE_SQUARED_NORM)
    squared_norms = f_select_le(squared_norms, maximum, squared_norms, maximum)
    return f_sqrt(f_max(squared_norms, f_broadcast(_MIN_TILE_SQUARED_NORM)))


cdef inline void _write_codes(
    Py_ssize_t stride, Py_ssize_t word_count, const float* tile, f32v norms, float* codes
) noexcept nogil:
    """Quantize LANES rows. Word j holds the codes of columns j and j + `word_count`."""
    cdef float scales[LANES]
    cdef Py_ssize_t i, j
    cdef i32v low_codes, high_codes
    f_store(scales, f_div(f_broadcast(_CODE_NORM), norms))
    for j from 0 <= j < word_count by LANES:
        for i in range(LANES):
            low_codes = f_round(f_mul(f_load(tile + i * stride + j), f_broadcast(scales[i])))
            high_codes = f_round(f_mul(f_load(tile + i * stride + j + word_count), f_broadcast(scales[i])))
            low_codes = i_and(low_codes, i_broadcast(0xFFFF))
            i_store(codes + i * stride + j, i_add(low_codes, i_shift_left(high_codes, 16)))


cdef inline void _transpose_tile(
    const float* tile, Py_ssize_t stride, Py_ssize_t word_count, float* columns
) noexcept nogil:
    """Copy word j of row i, of LANES rows, to columns[j * _TRANSPOSED_ROWS + i]."""
    cdef Py_ssize_t i, j
    for j from 0 <= j <= word_count - LANES by LANES:
        transpose_words(tile + j, stride, columns + j * _TRANSPOSED_ROWS, _TRANSPOSED_ROWS)
    for j in range(word_count & -LANES, word_count):
        for i in range(LANES):
            memcpy(columns + j * _TRANSPOSED_ROWS + i, tile + i * stride + j, sizeof(float))


cdef double _bound_code_error(Py_ssize_t column_count, double rounding_error) noexcept:
    """Return the most by which the cosine of two vectors exceeds the dot product of their codes over _CODE_NORM**2."""
    cdef double displacement = 0.51 * sqrt(column_count) / <double>_CODE_NORM
    return displacement * (2 + displacement) + 4 * rounding_error
