# Small dense linear algebra for projections and centroids: a register-blocked float32 matrix product, and modified
# Gram-Schmidt with reorthogonalization. BLAS measured slower overall: its threads ignore n_jobs, and keep spinning on
# the cores that the search needs next.

cdef enum:
    MATMUL_COLUMN_MULTIPLE = 32  # a multiple of TILE_ROWS on every instruction set


cdef void multiply_rows(
    const float* left, Py_ssize_t row_count, Py_ssize_t left_stride, Py_ssize_t inner_size, const float* right,
    Py_ssize_t column_count, float* out,
) noexcept nogil:
    """Compute out[:row_count, :column_count] = left[:row_count, :inner_size] @ right[:inner_size, :column_count].

    `column_count` must be a multiple of MATMUL_COLUMN_MULTIPLE.
    """
    cdef f32v totals[TILE_QUERIES][TILE_VECTORS]
    cdef f32v right_values[TILE_VECTORS]
    cdef const float* left_rows[TILE_QUERIES]
    cdef Py_ssize_t start_row, start_column, row, i, j, v
    for start_column from 0 <= start_column < column_count by TILE_ROWS:
        for start_row from 0 <= start_row < row_count by TILE_QUERIES:
            for i in range(TILE_QUERIES):
                row = min(start_row + i, row_count - 1)  # a partial tile repeats the last row
                left_rows[i] = left + row * left_stride
                for v in range(TILE_VECTORS):
                    totals[i][v] = f_broadcast(0)
            for j in range(inner_size):
                for v in range(TILE_VECTORS):
                    right_values[v] = f_load(right + j * column_count + start_column + v * LANES)
                for i in range(TILE_QUERIES):
                    for v in range(TILE_VECTORS):
                        totals[i][v] = f_fma(f_broadcast(left_rows[i][j]), right_values[v], totals[i][v])
            for i in range(TILE_QUERIES):
                row = min(start_row + i, row_count - 1)
                for v in range(TILE_VECTORS):
                    f_store(out + row * column_count + start_column + v * LANES, totals[i][v])


cdef inline float sum_float_squares(const float* values, Py_ssize_t count) noexcept nogil:
    """Return the sum of the squares of `values`, which are padded with zeros."""
    cdef f32v total = f_broadcast(0), other_total = f_broadcast(0)  # alternated, to halve the dependency chain
    cdef Py_ssize_t j
    for j from 0 <= j < count by LANES:
        total, other_total = other_total, f_accumulate(total, f_load(values + j), True)
    return f_reduce_add(f_add(total, other_total))


cdef pad_matmul_columns(matrix):
    """Return a float32 copy of `matrix`, padded with zeros for use as the `right` argument of multiply_rows."""
    cdef Py_ssize_t column_count = matrix.shape[1]
    cdef Py_ssize_t padded_count = ceil_div(column_count, MATMUL_COLUMN_MULTIPLE) * MATMUL_COLUMN_MULTIPLE
    padded = np.zeros((len(matrix), padded_count), np.float32)
    padded[:, :column_count] = matrix
    return padded


def multiply_matrices(const float[:, ::1] left, right):
    """Return left @ right, computed in float32."""
    cdef const float[:, ::1] padded_right = pad_matmul_columns(right)
    cdef Py_ssize_t row_count = left.shape[0], inner_size = left.shape[1], column_count = padded_right.shape[1]
    product = np.empty((row_count, column_count), np.float32)
    cdef float[:, ::1] out = product
    with nogil:
        multiply_rows(&left[0, 0], row_count, inner_size, inner_size, &padded_right[0, 0], column_count, &out[0, 0])
    return product[:, :right.shape[1]]


def orthonormalize_rows(vectors):
    """Return the rows of `vectors` orthonormalized in float64. A numerically dependent row becomes zero."""
    basis = pad_rows(np.asarray(vectors, np.float64))
    cdef double[:, ::1] view = basis
    cdef Py_ssize_t i, earlier, j, column_count = view.shape[1]
    # A pass that keeps less than this fraction of a row's squared norm loses orthogonality to cancellation, and is
    # repeated once. If that happens twice, the row is dependent (Kahan and Parlett's "twice is enough").
    cdef double min_kept_fraction = 0.25
    cdef double min_squared_norm = 1e-200
    cdef double old_squared_norm, squared_norm, coefficient, scale
    cdef double* row
    cdef int _
    with nogil:
        for i in range(view.shape[0]):
            row = &view[i, 0]
            for _ in range(2):
                old_squared_norm = sum_squares(row, column_count)
                for earlier in range(i):
                    coefficient = sum_products(row, &view[earlier, 0], column_count)
                    for j in range(column_count):
                        row[j] -= coefficient * view[earlier, j]
                squared_norm = sum_squares(row, column_count)
                if squared_norm > min_kept_fraction * old_squared_norm:
                    break
            scale = 0
            if squared_norm > max(min_kept_fraction * old_squared_norm, min_squared_norm):
                scale = 1 / sqrt(squared_norm)
            for j in range(column_count):
                row[j] *= scale
    return basis[:, :vectors.shape[1]]
