# A view of a C-contiguous matrix in any dtype that a model stores, with row prefetching, copying and conversion.

cdef enum:
    MAX_PREFETCH_LINES = 128  # cache lines of one row
    _PREFETCH_WINDOW_BYTES = 4096
    _MAX_PREFETCH_DISTANCE = 32  # rows

cdef struct Matrix:
    char* data
    Py_ssize_t row_count, column_count, row_bytes
    Py_ssize_t padded_row_bytes  # of a row that is read in whole vectors of D_LANES values
    char type_code  # the format character of the buffer protocol

ctypedef fused stored_value:
    uint8_t
    int8_t
    uint16_t
    int16_t
    float16
    float
    double

cdef char _NATIVE_BYTE_ORDER = ord("<" if np.little_endian else ">")  # some buffer formats start with this character


cdef Matrix view_matrix(array) except *:
    """Return a view of `array`, which the caller keeps alive."""
    cdef Py_buffer view
    cdef Matrix matrix
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef char type_code = view.format[1] if view.format[0] == _NATIVE_BYTE_ORDER else view.format[0]
    cdef bint is_supported = view.ndim == 2 and type_code in b"BbHhefd"
    if is_supported:
        matrix.data = <char*>view.buf
        matrix.row_count = view.shape[0]
        matrix.column_count = view.shape[1]
        matrix.row_bytes = matrix.column_count * view.itemsize
        matrix.padded_row_bytes = ((matrix.column_count + D_LANES - 1) & -D_LANES) * view.itemsize
        matrix.type_code = type_code
    PyBuffer_Release(&view)
    if not is_supported:
        raise TypeError(
            "array must be 2-D, of native 8-bit or 16-bit integers, float16, float32 or float64; "
            f"got ndim={array.ndim}, dtype={array.dtype}"
        )
    return matrix


cdef pad_rows(array):
    """Return a copy of a 2-D array whose rows are padded with zeros to a multiple of MAX_LANES."""
    padded = np.zeros((len(array), round_up_to_lanes(array.shape[1])), array.dtype)
    padded[:, :array.shape[1]] = array
    return padded


cdef inline char* get_row_pointer(const Matrix* matrix, Py_ssize_t row) noexcept nogil:
    return matrix.data + row * matrix.row_bytes


cdef inline const int32_t* get_optional_pointer(const int32_t[::1] indices) noexcept:
    if indices is None:
        return NULL
    return &indices[0]


cdef inline Py_ssize_t get_selected_index(const int32_t* selection, Py_ssize_t i) noexcept nogil:
    """Return selection[i]. A NULL selection is the identity."""
    return i if selection == NULL else selection[i]


cdef inline void prefetch_row(const Matrix* matrix, Py_ssize_t row, Py_ssize_t max_cache_lines) noexcept nogil:
    cdef const char* data = get_row_pointer(matrix, row)
    cdef Py_ssize_t offset, size_bytes = min(matrix.padded_row_bytes, max_cache_lines * CACHE_LINE_BYTES)
    prefetch(data)
    prefetch(data + size_bytes - 1)
    for offset from CACHE_LINE_BYTES <= offset < size_bytes by CACHE_LINE_BYTES:
        prefetch(data + offset)


cdef inline Py_ssize_t get_prefetch_distance(const Matrix* matrix) noexcept nogil:
    """Return how many rows ahead a pass over many rows should prefetch."""
    return min(1 + _PREFETCH_WINDOW_BYTES // matrix.row_bytes, <Py_ssize_t>_MAX_PREFETCH_DISTANCE)


cdef inline void copy_row(char* target, const char* source, Py_ssize_t size_bytes) noexcept nogil:
    # Two overlapping moves of a constant size cost less than a call to memcpy.
    if 16 <= size_bytes <= 32:
        memcpy(target, source, 16)
        memcpy(target + size_bytes - 16, source + size_bytes - 16, 16)
    elif 8 <= size_bytes < 16:
        memcpy(target, source, 8)
        memcpy(target + size_bytes - 8, source + size_bytes - 8, 8)
    else:
        memcpy(target, source, size_bytes)


cdef inline void convert_to_doubles(const stored_value* values, Py_ssize_t count, double* out) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        if stored_value is float16:
            out[j] = half_to_float(values[j].bits)
        else:
            out[j] = values[j]


cdef void convert_row(const Matrix* matrix, Py_ssize_t row, double* out) noexcept nogil:
    """Convert a row to float64, without reading or writing past its end."""
    cdef const char* data = get_row_pointer(matrix, row)
    if matrix.type_code == b"d":
        convert_to_doubles(<const double*>data, matrix.column_count, out)
    elif matrix.type_code == b"f":
        convert_to_doubles(<const float*>data, matrix.column_count, out)
    elif matrix.type_code == b"e":
        convert_to_doubles(<const float16*>data, matrix.column_count, out)
    elif matrix.type_code == b"B":
        convert_to_doubles(<const uint8_t*>data, matrix.column_count, out)
    elif matrix.type_code == b"b":
        convert_to_doubles(<const int8_t*>data, matrix.column_count, out)
    elif matrix.type_code == b"H":
        convert_to_doubles(<const uint16_t*>data, matrix.column_count, out)
    else:
        convert_to_doubles(<const int16_t*>data, matrix.column_count, out)


cdef inline void read_reals(const real* values, Py_ssize_t count, double* out) noexcept nogil:
    """Convert `count` values to float64 in whole vectors. The last vector of `out` is padded with zeros."""
    cdef Py_ssize_t j = 0
    while j + D_LANES < count:
        d_store(out + j, d_load_real(values + j))
        j += D_LANES
    d_store(out + j, d_mask_prefix(d_load_real(values + j), count - j))


cdef inline bint can_overread_row(const Matrix* matrix, Py_ssize_t row) noexcept nogil:
    """Return whether a vector load that runs past the end of `row` stays within the matrix."""
    return (matrix.row_count - row - 1) * matrix.column_count >= D_LANES


cdef inline void read_row(const Matrix* matrix, Py_ssize_t row, double* out) noexcept nogil:
    """Convert a row to float64. `out` is padded with zeros, and its padding stays zero."""
    cdef bint can_overread = can_overread_row(matrix, row)
    if can_overread and matrix.type_code == b"d":
        read_reals(<const double*>get_row_pointer(matrix, row), matrix.column_count, out)
    elif can_overread and matrix.type_code == b"f":
        read_reals(<const float*>get_row_pointer(matrix, row), matrix.column_count, out)
    elif can_overread and matrix.type_code == b"e":
        read_reals(<const float16*>get_row_pointer(matrix, row), matrix.column_count, out)
    else:
        convert_row(matrix, row, out)


cdef void gather_rows(const Matrix* source, const int32_t* selection, Py_ssize_t count, char* target) noexcept nogil:
    """Copy row selection[i] of `source` to row i of `target`, for each i below `count`."""
    cdef Py_ssize_t i, prefetch_distance = get_prefetch_distance(source)
    for i in range(count):
        if i + prefetch_distance < count:
            prefetch_row(source, selection[i + prefetch_distance], MAX_PREFETCH_LINES)
        copy_row(target + i * source.row_bytes, get_row_pointer(source, selection[i]), source.row_bytes)
