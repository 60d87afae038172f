# CellScanIndex: an L2 scan whose inverted lists are Voronoi cells, pruned by separating hyperplanes
# (partition/voronoi.pyx). All lists share one center, so a query is quantized once however many it scans.
#
# A query takes the cells in three phases: its own, the nearest few, and the rest. The first two leave its threshold
# close to the final one, so the third prunes about as many cells and rows as it can.

cdef enum:
    _NEAR_CELL_COUNT = 8

cdef struct _CellWorkspace:
    _ScanWorkspace group  # only its quantized queries are its own; each list is scanned for a copy of some of them
    float* cell_bounds  # a row of `query_stride` lower bounds for each cell
    Py_ssize_t query_stride
    float* near_cutoffs  # for each query, the largest bound of its nearest cells
    # In the current phase, a query scans the cells whose bound is in (min_bound, max_bound].
    float* min_bounds
    float* max_bounds
    int32_t* selected_queries
    float* query_batch  # temporary: the input and the output of CellBounds.compute_lower_bounds
    float* batch_bounds


cdef _CellWorkspace* _create_cell_workspace(
    const _ScanWorkspace* workspace, CellBounds bounds, Py_ssize_t dims, Scratch scratch
) except NULL:
    cdef _CellWorkspace* cells = <_CellWorkspace*>scratch.allocate(sizeof(_CellWorkspace))
    cdef Py_ssize_t group_size = workspace.group_size
    # An odd number of cache lines spreads the bounds of one query over all cache sets.
    cdef Py_ssize_t stride = round_up_to_lanes(group_size) | MAX_LANES
    cells.group = workspace[0]
    cells.group.queries = <_QuantizedQuery*>scratch.allocate_zeros(group_size * sizeof(_QuantizedQuery))
    cells.group.query_codes = <uint8_t*>scratch.allocate_zeros(group_size * workspace.code_stride)
    cells.query_stride = stride
    cells.cell_bounds = <float*>scratch.allocate_zeros((bounds.cell_count + 3) * stride * sizeof(float))
    cells.near_cutoffs = cells.cell_bounds + bounds.cell_count * stride
    cells.min_bounds = cells.near_cutoffs + stride
    cells.max_bounds = cells.min_bounds + stride
    cells.selected_queries = <int32_t*>scratch.allocate(stride * sizeof(int32_t))
    cells.query_batch = <float*>scratch.allocate_zeros(CELL_BATCH_SIZE * round_up_to_lanes(dims) * sizeof(float))
    cells.batch_bounds = <float*>scratch.allocate(bounds.workspace_length * sizeof(float))
    return cells


cdef void _bound_cells(
    _CellWorkspace* cells, CellBounds bounds, const QueryState* states, Py_ssize_t start, Py_ssize_t count,
    Py_ssize_t dims,
) noexcept nogil:
    """Set `cell_bounds` and `near_cutoffs` for up to CELL_BATCH_SIZE queries from `states[start]` on."""
    cdef Py_ssize_t i, j, cell, stride = round_up_to_lanes(dims), padded_count = bounds.padded_count
    cdef Py_ssize_t near_count = min(bounds.cell_count, <Py_ssize_t>_NEAR_CELL_COUNT)
    cdef const float* batch_bounds = cells.batch_bounds
    cdef float* cell_bounds
    for i in range(count):
        for j in range(dims):
            cells.query_batch[i * stride + j] = states[start + i].coordinates[j]
    bounds.compute_lower_bounds(cells.query_batch, count, cells.batch_bounds)
    for cell in range(bounds.cell_count):
        cell_bounds = cells.cell_bounds + cell * cells.query_stride + start
        for i in range(count):
            cell_bounds[i] = batch_bounds[i * padded_count + cell]
    for i in reversed(range(count)):  # the selection overwrites the vector that follows its input
        cells.near_cutoffs[start + i] = select_approximate_kth(
            cells.batch_bounds + i * padded_count, bounds.cell_count, near_count
        )


cdef int _scan_cell_list(
    const _QuantizedRows* rows, Py_ssize_t list_index, Py_ssize_t cell, _ScanWorkspace* workspace,
    Py_ssize_t query_count,
) except -1 nogil:
    """Scan one list for the queries that take its `cell` in the current phase."""
    cdef _CellWorkspace* cells = workspace.cells
    cdef const float* cell_bounds = cells.cell_bounds + cell * cells.query_stride
    cdef int32_t* selected = cells.selected_queries
    cdef Py_ssize_t i, q, selected_count = 0, code_stride = workspace.code_stride
    cdef uint32_t mask
    for q from 0 <= q < query_count by LANES:
        mask = f_le(f_load(cell_bounds + q), f_load(cells.max_bounds + q)) & make_prefix_mask(query_count - q)
        mask &= ~f_le(f_load(cell_bounds + q), f_load(cells.min_bounds + q))
        i_compress_store(selected + selected_count, i_add(i_load(LANE_INDICES), i_broadcast(q)), mask)
        selected_count += count_bits(mask)
    if selected_count == 0:
        return 0
    for i in range(selected_count):
        q = selected[i]
        workspace.queries[i] = cells.group.queries[q]
        memcpy(workspace.query_codes + i * code_stride, cells.group.query_codes + q * code_stride, code_stride)
    _scan_list(rows, rows.lists + list_index, workspace, selected_count)
    for i in range(selected_count):
        q = selected[i]
        cells.max_bounds[q] = min(cells.max_bounds[q], workspace.queries[i].state.threshold)
    return 0


@cython.final
cdef class CellScanIndex(ScanIndex):
    """`list_cells` holds the cell of each list. `uses_cascade` adds full codes (cascade.pyx), and needs a projection.

    The other arguments are those of ScanIndex, with a shared center and a non-binary L2 embedding.
    """

    cdef CellBounds cell_bounds
    cdef const int32_t[::1] list_cells
    cdef bint uses_cascade
    cdef _FullCodes full_codes

    def __init__(self, *, CellBounds cell_bounds not None, list_cells, bint uses_cascade, **scan_arguments):
        ScanIndex.__init__(self, **scan_arguments)
        self.cell_bounds = cell_bounds
        self.list_cells = list_cells
        self.uses_cascade = uses_cascade
        self.consumes_coordinates = False
        cdef Py_ssize_t row_count = self.partition_offsets[self.list_count]
        if uses_cascade:
            self.full_codes = _describe_full_codes(self.space.embedding.dims, sizeof(int8_t), _MAX_FULL_ROW_CODE)
            self.full_codes.data = <char*>self.buffers.allocate(row_count * self.full_codes.stride)

    def build_partition(self, Py_ssize_t partition):
        ScanIndex.build_partition(self, partition)
        if not self.uses_cascade:
            return
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = create_embedded_row_reader(self.space, self.source_array, scratch)
        cdef const _InvertedList* inverted_list = self.rows.lists + partition
        cdef Py_ssize_t start = inverted_list.start_position, count = inverted_list.row_count
        with nogil:
            if not _quantize_full_rows(&self.full_codes, &reader, self.storage.row_ids, start, count, scratch):
                self.error_model.preserves_order = False

    def finish_build(self, duplicate_offsets):
        ScanIndex.finish_build(self, duplicate_offsets)
        if self.uses_cascade:
            self.max_residual_norm = INFINITY  # full codes include the residual, so `bound_offset` must not

    cpdef Py_ssize_t get_group_size(self, Py_ssize_t k):
        """Only some queries of a group scan each list, so the largest group is the fastest."""
        return self._limit_group_size(_MAX_SCAN_GROUP_SIZE)

    cdef void* create_workspace(
        self, QueryState* states, Py_ssize_t group_size, RowStripe stripe, Scratch scratch
    ) except NULL:
        cdef _ScanWorkspace* workspace
        workspace = <_ScanWorkspace*>ScanIndex.create_workspace(self, states, group_size, stripe, scratch)
        workspace.cells = _create_cell_workspace(workspace, self.cell_bounds, self.rows.dims, scratch)
        if self.uses_cascade:
            workspace.cascade = _create_cascade_workspace(
                self.full_codes, group_size, states.context.effective_k, scratch
            )
        return workspace

    cdef int _scan_lists(self, _ScanWorkspace* workspace, QueryState* states, Py_ssize_t count) except -1 nogil:
        cdef _CellWorkspace* cells = workspace.cells
        cdef Py_ssize_t q
        for q from 0 <= q < count by EMBED_BATCH_SIZE:
            _quantize_query_batch(self.rows, &cells.group, states, q, min(count - q, <Py_ssize_t>EMBED_BATCH_SIZE))
        for q from 0 <= q < count by CELL_BATCH_SIZE:
            _bound_cells(
                cells, self.cell_bounds, states, q, min(count - q, <Py_ssize_t>CELL_BATCH_SIZE), self.rows.dims
            )
        if self.uses_cascade:
            _load_cascade_queries(workspace.cascade, states, count)

        for q in range(count):
            cells.min_bounds[q] = -1
            cells.max_bounds[q] = 0
        self._run_phase(workspace, count)
        for q in range(count):
            cells.min_bounds[q] = 0
            cells.max_bounds[q] = min(cells.near_cutoffs[q], self._tighten_by_refinement(states + q))
        self._run_phase(workspace, count)
        for q in range(count):
            cells.min_bounds[q] = cells.near_cutoffs[q]
            cells.max_bounds[q] = self._tighten_by_refinement(states + q)
        return self._run_phase(workspace, count)

    cdef int _run_phase(self, _ScanWorkspace* workspace, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t list_index
        for list_index from workspace.stripe.index <= list_index < self.list_count by workspace.stripe.count:
            _scan_cell_list(&self.rows, list_index, self.list_cells[list_index], workspace, count)
        return 0

    cdef float _tighten_by_refinement(self, QueryState* state) except -1 nogil:
        """Return the query's threshold, after refining its best candidates unless full codes bound them from above."""
        if not (self.uses_cascade and state.preserves_order):
            _update_threshold_from_slots(state)
            refine_best_candidates(state)
        return state.threshold
