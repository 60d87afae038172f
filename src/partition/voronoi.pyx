# Lower bounds on the L2 distance from a query to all rows of a Voronoi cell, that is, to all rows that have the same
# nearest centroid. In many dimensions the balls around two cells nearly always overlap, but a hyperplane still
# separates them (Uhlmann's generalized hyperplane; cluster distance bounding by Ramaswamy and Rose).
#
# A point p has the score |c|**2 - 2 p.c for the centroid c. Its gap to a cell is its score there minus that for its
# own cell. Let a query q be in cell a and a row x in cell b. The norms cancel, so that by Cauchy-Schwarz
#
#   gap(q, b) + gap(x, a) = 2 (q - x).(c_a - c_b) <= 2 |q - x| |c_a - c_b|
#
# The smallest gap(x, a) of each cell is measured when its rows are assigned, so a wrong assignment does no harm.

cdef enum:
    CELL_BATCH_SIZE = _ASSIGN_BATCH_SIZE
    _SCORE_ROUNDING_COUNT = 8  # float32 roundings of a score, in addition to one for each axis

cdef double _MIN_CENTROID_DISTANCE = 1e-15  # keeps its reciprocal finite
cdef double _GAP_UNDERFLOW_MARGIN = 1e-30


cdef inline float _get_score_error_ratio(CentroidPartitioner partitioner) noexcept nogil:
    """Return twice the most that a computed score is off, as a fraction of |p|**2 + 2 |c|**2."""
    return (partitioner.axes.shape[0] + _SCORE_ROUNDING_COUNT) * 2.0 ** -23


cdef void _compute_gaps(
    CentroidPartitioner partitioner, const float* points, Py_ssize_t count, int32_t* cells, float* workspace
) noexcept nogil:
    """Write each point's cell to `cells`, and its gaps to a row of `workspace`, less the error that |p| causes."""
    cdef Py_ssize_t i, j, padded_count = partitioner.weights.shape[1], stride = round_up_to_lanes(partitioner.dims)
    cdef const float* squared_norms = &partitioner.squared_norms[0]
    cdef float error_ratio = _get_score_error_ratio(partitioner)
    cdef float own_score
    cdef float* products
    cdef f32v scores
    partitioner.assign_batch(points, count, cells, workspace)  # leaves the products in `workspace`
    for i in range(count):
        products = workspace + i * padded_count
        own_score = products[cells[i]] + squared_norms[cells[i]]
        own_score += 2 * error_ratio * sum_float_squares(points + i * stride, partitioner.dims)
        for j from 0 <= j < padded_count by LANES:
            scores = f_add(f_load(products + j), f_load(squared_norms + j))
            f_store(products + j, f_sub(scores, f_broadcast(own_score)))


def assign_cells(CentroidPartitioner partitioner not None, FilterSpace space not None, rows, int32_t[::1] cells):
    """Write each row's cell to `cells`. Return a matrix of the smallest gap from the rows of each cell to each cell.

    If `space` has a projection, `rows` is the output of FilterSpace.project_rows.
    """
    cdef Scratch scratch = Scratch()
    cdef EmbeddedRowReader reader = create_embedded_row_reader(space, rows, scratch, space.has_projection)
    cdef Py_ssize_t start, i, j, count, row_count = reader.rows.row_count, padded_count = partitioner.weights.shape[1]
    cdef float* batch = <float*>scratch.allocate_zeros(CELL_BATCH_SIZE * round_up_to_lanes(space.dims) * sizeof(float))
    cdef float* gaps = <float*>scratch.allocate(partitioner.workspace_length * sizeof(float))
    cdef float* cell_gaps
    min_gaps = np.full((partitioner.partition_count, padded_count), np.inf, np.float32)
    cdef float[:, ::1] min_gap_view = min_gaps
    with nogil:
        for start from 0 <= start < row_count by CELL_BATCH_SIZE:
            count = min(<Py_ssize_t>CELL_BATCH_SIZE, row_count - start)
            read_float32_rows(&reader, NULL, row_count, start, count, space.dims, batch)
            _compute_gaps(partitioner, batch, count, &cells[start], gaps)
            for i in range(count):
                cell_gaps = &min_gap_view[cells[start + i], 0]
                for j from 0 <= j < padded_count by LANES:
                    f_store(cell_gaps + j, f_min(f_load(cell_gaps + j), f_load(gaps + i * padded_count + j)))
    return min_gaps


@cython.final
cdef class CellBounds:
    """The bounds of the cells of `partitioner`. `min_gaps` is the elementwise minimum of `assign_cells` on all rows."""

    cdef CentroidPartitioner partitioner
    cdef Py_ssize_t cell_count, padded_count, workspace_length
    # Both are indexed by the query's cell, and then by the row's.
    cdef float[:, ::1] row_gaps
    cdef float[:, ::1] gap_factors  # 1 / (2 |c_a - c_b|)

    def __init__(self, CentroidPartitioner partitioner not None, const float[:, ::1] min_gaps):
        self.partitioner = partitioner
        self.cell_count = partitioner.partition_count
        self.padded_count = partitioner.weights.shape[1]
        self.workspace_length = partitioner.workspace_length
        self.row_gaps = np.zeros((self.cell_count, self.padded_count), np.float32)
        self.gap_factors = np.ones((self.cell_count, self.padded_count), np.float32)
        cdef const double[:, ::1] weights = pad_rows(np.asarray(partitioner.weights).T.astype(np.float64))  # -2 c
        cdef double error_ratio = _get_score_error_ratio(partitioner), error, doubled_distance
        cdef Py_ssize_t a, b
        for a in range(self.cell_count):
            for b in range(a + 1):
                error = 4 * error_ratio * (partitioner.squared_norms[a] + partitioner.squared_norms[b])
                self.row_gaps[a, b] = min_gaps[b, a] - error - _GAP_UNDERFLOW_MARGIN
                self.row_gaps[b, a] = min_gaps[a, b] - error - _GAP_UNDERFLOW_MARGIN
                doubled_distance = sqrt(
                    compute_ordered_sum(SQUARED_DIFF, &weights[a, 0], &weights[b, 0], NULL, weights.shape[1])
                )
                self.gap_factors[a, b] = self.gap_factors[b, a] = 1 / (doubled_distance + _MIN_CENTROID_DISTANCE)

    cdef void compute_lower_bounds(self, const float* queries, Py_ssize_t count, float* workspace) noexcept nogil:
        """For up to CELL_BATCH_SIZE padded queries, write `padded_count` bounds on the squared distance to `workspace`.

        The bound is 0 for the query's own cell, and FLOAT_MAX for a cell without rows.
        """
        cdef int32_t cells[CELL_BATCH_SIZE]
        cdef Py_ssize_t i, j
        cdef float* bounds
        cdef f32v gap_sum, separation
        _compute_gaps(self.partitioner, queries, count, cells, workspace)
        for i in range(count):
            bounds = workspace + i * self.padded_count
            for j from 0 <= j < self.padded_count by LANES:
                gap_sum = f_add(f_load(bounds + j), f_load(&self.row_gaps[cells[i], j]))
                separation = f_mul(f_max(gap_sum, f_broadcast(0)), f_load(&self.gap_factors[cells[i], j]))
                f_store(bounds + j, f_min(f_mul(separation, separation), f_broadcast(FLOAT_MAX)))
