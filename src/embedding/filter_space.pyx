# The space in which an index filters rows: a metric's contractive embedding, optionally followed by a contractive
# linear projection (principal components for L2, sums of column groups for L1).

cdef enum:
    # Rows are projected in batches that fit the L1 cache: whole tiles of TILE_QUERIES rows, up to these limits.
    _PROJECTION_BATCH_DIMS = 512  # padded dimensions times tiles
    _MAX_PROJECTION_BATCH_TILES = 8


@cython.final
cdef class FilterSpace:
    """A metric, its embedding, and an optional projection of the embedded coordinates onto the columns of `basis`."""

    cdef MetricParams metric
    cdef Embedding embedding
    cdef const float* basis  # `embedding.dims` rows of `basis_column_count`; NULL without a projection
    cdef Py_ssize_t basis_column_count  # `dims`, padded for multiply_rows
    cdef const double* origin  # of the projection; residuals are small only if it lies among the rows
    cdef float embedding_relative_error
    cdef bint is_norm  # the metric increases with a norm of the column differences
    cdef readonly Py_ssize_t dims  # after the projection
    cdef readonly bint has_projection
    cdef readonly object embedding_spec  # the knn_fast._metrics.embedding.Embedding
    cdef BufferOwner buffers

    def __init__(self, metric_params, embedding, basis=None, origin=None):
        self.buffers = BufferOwner()
        self.metric = read_metric_params(metric_params, self.buffers)
        self.embedding = _read_embedding(embedding, self.metric.column_count, self.buffers)
        self.embedding_spec = embedding
        self.is_norm = metric_params.bound == "norm"
        self.embedding_relative_error = embedding.embedding_relative_error
        self.origin = self.buffers.copy_doubles(np.zeros(embedding.dims) if origin is None else origin)
        self.has_projection = basis is not None
        self.dims = basis.shape[1] if self.has_projection else embedding.dims
        if self.has_projection:
            self.store_basis(pad_matmul_columns(basis))

    cdef int store_basis(self, const float[:, ::1] padded_basis) except -1:
        cdef Py_ssize_t size_bytes = padded_basis.shape[0] * padded_basis.shape[1] * sizeof(float)
        self.basis_column_count = padded_basis.shape[1]
        self.basis = <float*>memcpy(self.buffers.allocate(size_bytes), &padded_basis[0, 0], size_bytes)
        return 0

    def project_rows(self, rows, float[:, ::1] out, float[::1] residual_norms, const int32_t[::1] row_ids):
        """Write the float32 coordinates of rows[row_ids] to `out`.

        With a projection, also write an upper bound on each row's residual norm to `residual_norms`.
        """
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = create_embedded_row_reader(self, rows, scratch)
        cdef Py_ssize_t start, i, count, row_count = out.shape[0]
        cdef Py_ssize_t embedded_dims = self.embedding.dims, stride = round_up_to_lanes(embedded_dims)
        cdef Py_ssize_t tile_count = min(1 + _PROJECTION_BATCH_DIMS // stride, <Py_ssize_t>_MAX_PROJECTION_BATCH_TILES)
        cdef Py_ssize_t batch_size = tile_count * TILE_QUERIES
        cdef float* embedded = <float*>scratch.allocate_zeros(batch_size * stride * sizeof(float))
        cdef float* projected = <float*>scratch.allocate(batch_size * self.basis_column_count * sizeof(float))
        cdef const float* projected_row
        with nogil:
            for start from 0 <= start < row_count by batch_size:
                count = min(batch_size, row_count - start)
                reader.is_lossless = True
                read_float32_rows(&reader, &row_ids[0], row_count, start, count, embedded_dims, embedded)
                if self.basis == NULL:
                    for i in range(count):
                        memcpy(&out[start + i, 0], embedded + i * stride, embedded_dims * sizeof(float))
                    continue
                multiply_rows(embedded, count, stride, embedded_dims, self.basis, self.basis_column_count, projected)
                for i in range(count):
                    projected_row = projected + i * self.basis_column_count
                    memcpy(&out[start + i, 0], projected_row, self.dims * sizeof(float))
                    if reader.is_lossless:
                        residual_norms[start + i] = self.bound_residual_norm(embedded + i * stride, projected_row)
                    else:
                        residual_norms[start + i] = INFINITY

    cdef inline float bound_residual_norm(self, const float* embedded, const float* projected) noexcept nogil:
        """Return an upper bound on the norm of the component of `embedded` that the projection discards.

        It is infinite for L1, where no bound is known.
        """
        cdef float max_relative_error = 0.5, underflow_margin = 1e-30
        if not self.embedding.is_l2 or self.embedding_relative_error >= max_relative_error:
            return INFINITY
        # Let x be `embedded`, p be `projected` and e be embedding_relative_error. p is within e / 2 * |x| of the exact
        # projection, so the squared residual norm is at most (1 + e + e**2 / 2) * |x|**2 - |p|**2. The rest of the
        # factor 1 + 2 * e covers the rounding of these two sums.
        cdef float squared_norm = sum_float_squares(embedded, self.embedding.dims)
        cdef float squared_residual = squared_norm * (1 + 2 * self.embedding_relative_error)
        squared_residual -= sum_float_squares(projected, self.dims)
        return sqrtf(max(squared_residual, <float>0) + underflow_margin)


cdef EmbeddedRowReader create_embedded_row_reader(
    FilterSpace space, rows, Scratch scratch, bint is_projected=False
) except *:
    """If `is_projected`, `rows` is the output of FilterSpace.project_rows, and is read unchanged."""
    cdef Py_ssize_t size_bytes = round_up_to_lanes(space.embedding.dims) * sizeof(double)
    cdef EmbeddedRowReader reader
    reader.rows = view_matrix(rows)
    reader.metric = &space.metric
    reader.embedding = space.embedding
    reader.origin = space.origin
    reader.coordinates = <double*>scratch.allocate_zeros(size_bytes)
    reader.temp_buffer = <double*>scratch.allocate_zeros(size_bytes)
    reader.is_lossless = True
    if is_projected:
        reader.embedding.kind = IDENTITY
        reader.embedding.one_hot_count = 0
        reader.embedding.imputed_values = NULL
        reader.origin = <double*>scratch.allocate_zeros(size_bytes)
    return reader
