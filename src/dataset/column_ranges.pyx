# The range of the values in a matrix: a check of their magnitude, each column's minimum, maximum and NaN count, and
# the largest norm of a row.

cdef enum:
    _MAX_STORED_INTEGER = 65535  # stored integers have at most 16 bits


cdef inline bint _are_values_within_magnitude(
    const cython.floating* values, Py_ssize_t count, cython.floating max_magnitude
) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t has_invalid_value = 0
    for i in range(count):  # no early exit, so that the compiler vectorizes the loop
        has_invalid_value |= not abs(values[i]) <= max_magnitude
    return not has_invalid_value


cdef inline float _find_max_half_magnitude(const float16* values, Py_ssize_t count) noexcept nogil:
    """Return NaN if any value is NaN. Without the sign, bit patterns have the order of the magnitudes, then NaN."""
    cdef int16_t magnitude_bits, max_bits = 0
    cdef Py_ssize_t i
    for i in range(count):
        magnitude_bits = values[i].bits & 0x7FFF
        max_bits = max(max_bits, magnitude_bits)
    return half_to_float(max_bits)


cdef bint are_rows_within_magnitude(
    const Matrix* matrix, Py_ssize_t start, Py_ssize_t count, double max_magnitude
) noexcept nogil:
    """Return whether `count` rows from `start` hold no NaN and no absolute value above `max_magnitude`.

    For an integer matrix, the range of the widest integer dtype is tested and the values are not read.
    """
    cdef const char* data = get_row_pointer(matrix, start)
    cdef Py_ssize_t value_count = count * matrix.column_count
    cdef double max_float32_magnitude = 3e38  # finite in float32, so that infinity fails the test
    if matrix.type_code == b"d":
        return _are_values_within_magnitude(<const double*>data, value_count, max_magnitude)
    if matrix.type_code == b"f":
        max_magnitude = min(max_magnitude, max_float32_magnitude)
        return _are_values_within_magnitude(<const float*>data, value_count, <float>max_magnitude)
    if matrix.type_code == b"e":
        return _find_max_half_magnitude(<const float16*>data, value_count) <= max_magnitude
    return max_magnitude >= <double>_MAX_STORED_INTEGER


def is_within_magnitude(rows, double max_magnitude):
    """Return True only if `rows` holds no NaN and no absolute value above `max_magnitude`."""
    cdef Matrix matrix = view_matrix(rows)
    return are_rows_within_magnitude(&matrix, 0, matrix.row_count, max_magnitude)


def compute_column_ranges(rows):
    """Return an array of three rows: each column's minimum and maximum, ignoring NaN, and its NaN count."""
    cdef Matrix matrix = view_matrix(rows)
    workspace = np.tile([[np.inf], [-np.inf], [0], [0]], round_up_to_lanes(matrix.column_count))
    cdef double[:, ::1] view = workspace
    cdef double* minimums = &view[0, 0]
    cdef double* maximums = &view[1, 0]
    cdef double* nan_counts = &view[2, 0]
    cdef double* values = &view[3, 0]
    cdef Py_ssize_t row, j
    cdef f64v value
    with nogil:
        for row in range(matrix.row_count):
            read_row(&matrix, row, values)
            for j from 0 <= j < matrix.column_count by D_LANES:
                value = d_load(values + j)
                d_store(minimums + j, d_min(d_load(minimums + j), d_replace_nan(value, d_broadcast(INFINITY))))
                d_store(maximums + j, d_max(d_load(maximums + j), d_replace_nan(value, d_broadcast(-INFINITY))))
                d_store(nan_counts + j, d_add(d_load(nan_counts + j), d_not_equal(value, value)))
    return workspace[:3, :matrix.column_count]


def compute_max_squared_norm(rows):
    """Return the largest squared L2 norm of a row, or infinity if a row holds NaN."""
    cdef Matrix matrix = view_matrix(rows)
    cdef double[::1] values = np.zeros(round_up_to_lanes(matrix.column_count))
    cdef double squared_norm, max_squared_norm = 0
    cdef Py_ssize_t row, j
    cdef f64v value, even_total, odd_total
    with nogil:
        for row in range(matrix.row_count):
            read_row(&matrix, row, &values[0])
            even_total = odd_total = d_broadcast(0)  # two dependency chains
            for j from 0 <= j < matrix.column_count by 2 * D_LANES:
                value = d_load(&values[j])
                even_total = d_add(even_total, d_mul(value, value))
                value = d_load(&values[j + D_LANES])
                odd_total = d_add(odd_total, d_mul(value, value))
            squared_norm = d_reduce_add(d_add(even_total, odd_total))
            max_squared_norm = max(max_squared_norm, squared_norm) if squared_norm == squared_norm else INFINITY
    return max_squared_norm
