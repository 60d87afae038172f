# Partitioners (faiss: coarse quantizers) assign each row to a partition, so that partitions can be built in parallel,
# and each query to the partition that contains it, so that nearby queries are searched together.
#
# They are fitted to a sample. Bounds are computed later, from the rows that each partition received, so a poor
# assignment costs time but never changes a result.

cdef enum:
    _ASSIGN_BATCH_SIZE = 16  # rows

SAMPLE_ROWS_PER_PARTITION = LEAF_SIZE


cdef class Partitioner:
    cdef readonly Py_ssize_t partition_count
    cdef Py_ssize_t dims
    cdef Py_ssize_t workspace_length  # the number of floats that `assign_batch` needs
    cdef BufferOwner buffers

    cdef void assign_batch(self, const float* rows, Py_ssize_t count, int32_t* keys, float* workspace) noexcept nogil:
        """Write the partitions of the first `count` rows. `rows` holds _ASSIGN_BATCH_SIZE padded rows."""

    def assign_partitions(self, FilterSpace space not None, rows, bint is_projected, int32_t[::1] keys):
        """Write each row's partition to `keys`."""
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = create_embedded_row_reader(space, rows, scratch, is_projected)
        cdef Py_ssize_t start, count, row_count = reader.rows.row_count, stride = round_up_to_lanes(self.dims)
        cdef float* batch = <float*>scratch.allocate_zeros(_ASSIGN_BATCH_SIZE * stride * sizeof(float))
        cdef float* workspace = <float*>scratch.allocate(self.workspace_length * sizeof(float))
        with nogil:
            for start from 0 <= start < row_count by _ASSIGN_BATCH_SIZE:
                count = min(<Py_ssize_t>_ASSIGN_BATCH_SIZE, row_count - start)
                read_float32_rows(&reader, NULL, row_count, start, count, self.dims, batch)
                self.assign_batch(batch, count, &keys[start], workspace)


@cython.final
cdef class KDPartitioner(Partitioner):
    """A binary KD-tree, with one partition for every SAMPLE_ROWS_PER_PARTITION rows of `sample`."""

    cdef SplitNode* splits  # indexed as BuildBuffer describes
    cdef Py_ssize_t root
    cdef bint is_forest  # a row descends from `roots[key]`, where `key` is the initial value of its key
    cdef const int32_t[::1] roots

    def __init__(self, const float[:, ::1] sample):
        cdef Scratch scratch = Scratch()
        cdef BuildBuffer buffer = create_build_buffer(sample.shape[0], sample.shape[1], scratch)
        cdef Py_ssize_t i
        self.allocate_splits(buffer.dims, ceil_div(buffer.row_count, LEAF_SIZE), 0)
        buffer.splits = self.splits
        buffer.total_leaf_count = self.partition_count
        with nogil:
            for i in range(buffer.row_count):
                set_build_row(&buffer, i, &sample[i, 0], i)
            self.root = split_recursively(&buffer, 0, self.partition_count)

    cdef int allocate_splits(self, Py_ssize_t dims, Py_ssize_t partition_count, Py_ssize_t top_split_count) except -1:
        self.buffers = BufferOwner()
        self.dims = dims
        self.partition_count = partition_count
        self.splits = <SplitNode*>self.buffers.allocate((2 * partition_count + top_split_count) * sizeof(SplitNode))
        return 0

    cdef void attach_top_tree(self, KDPartitioner top, const int32_t[::1] subtree_roots) noexcept:
        """Copy the splits of `top` above this tree's. Its partition i leads to the split node `subtree_roots[i]`."""
        cdef Py_ssize_t i, side, child, index_shift = 2 * self.partition_count - top.partition_count
        cdef SplitNode* split
        self.root = top.root + index_shift
        for i in range(top.partition_count + 1, 2 * top.partition_count):
            split = self.splits + i + index_shift
            split[0] = top.splits[i]
            for side in range(2):
                child = split.children[side]
                split.children[side] = subtree_roots[child] if child < top.partition_count else child + index_shift

    cdef void assign_batch(self, const float* rows, Py_ssize_t count, int32_t* keys, float* workspace) noexcept nogil:
        # All rows descend in lockstep, so that their loads overlap. A leaf is its own child, so early rows stay there.
        cdef int32_t nodes[_ASSIGN_BATCH_SIZE]
        cdef Py_ssize_t i, pending_row, stride = round_up_to_lanes(self.dims)
        cdef int32_t leaf_count = self.partition_count
        cdef const SplitNode* splits = self.splits
        cdef const SplitNode* split
        for i in range(_ASSIGN_BATCH_SIZE):
            nodes[i] = self.root
        if self.is_forest:
            for i in range(count):
                nodes[i] = self.roots[keys[i]]
        for pending_row in range(count):
            while nodes[pending_row] >= leaf_count:
                for i in range(_ASSIGN_BATCH_SIZE):
                    split = splits + nodes[i]
                    nodes[i] = split.children[rows[i * stride + split.axis] > split.value]
        memcpy(keys, nodes, count * sizeof(int32_t))


@cython.final
cdef class CentroidPartitioner(Partitioner):
    """Assigns each row to its nearest centroid. Unlike KD splits in many dimensions, this keeps clusters whole.

    Rows have `dims` coordinates, of which the centroids have those listed in `axes`, in ascending order.
    """

    # The nearest centroid c minimizes |c|**2 - 2 x . c.
    cdef const float[:, ::1] weights  # -2 c, one column for each centroid
    cdef const float[::1] squared_norms  # infinity in the padding
    cdef const int64_t[::1] axes

    def __init__(self, centroids, axes, Py_ssize_t dims):
        self.partition_count = len(centroids)
        self.dims = dims
        self.axes = axes
        self.weights = pad_matmul_columns(-2 * centroids.T)
        squared_norms = np.full(self.weights.shape[1], np.inf, np.float32)
        squared_norms[:self.partition_count] = np.einsum("ij,ij->i", centroids, centroids)
        self.squared_norms = squared_norms
        self.workspace_length = _ASSIGN_BATCH_SIZE * (len(squared_norms) + len(axes))

    cdef void assign_batch(self, const float* rows, Py_ssize_t count, int32_t* keys, float* workspace) noexcept nogil:
        cdef Py_ssize_t i, j, padded_count = self.weights.shape[1], axis_count = self.axes.shape[0]
        cdef Py_ssize_t stride = round_up_to_lanes(self.dims)
        cdef const int64_t* axes = &self.axes[0]
        cdef float* products = workspace
        cdef float* selected_columns = workspace + _ASSIGN_BATCH_SIZE * padded_count
        cdef f32v scores, indices, min_scores, min_indices
        if axis_count < self.dims:
            for i in range(count):
                for j in range(axis_count):
                    selected_columns[i * axis_count + j] = rows[i * stride + axes[j]]
            rows = selected_columns
            stride = axis_count
        multiply_rows(rows, count, stride, axis_count, &self.weights[0, 0], padded_count, products)
        for i in range(count):
            min_scores = f_broadcast(FLOAT_MAX)
            min_indices = f_broadcast(0)
            for j from 0 <= j < padded_count by LANES:
                scores = f_add(f_load(products + i * padded_count + j), f_load(&self.squared_norms[j]))
                indices = i_to_float(i_add(i_load(LANE_INDICES), i_broadcast(j)))
                min_indices = f_select_le(scores, min_scores, indices, min_indices)
                min_scores = f_select_le(scores, min_scores, scores, min_scores)
            min_indices = f_select_le(min_scores, f_broadcast(f_reduce_min(min_scores)), min_indices, f_broadcast(0))
            keys[i] = <int32_t>f_reduce_max(min_indices)
