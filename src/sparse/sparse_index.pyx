# SparseIndex: the Python interface of the segmented inverted index, and the loop over one chunk of queries.

cdef double _SPARSE_TOLERANCE_FACTOR = 1 + 2.0 ** -22


@cython.final
@cython.internal
cdef class _SparseSearch:
    """The state of one thread's search for a chunk of queries."""

    cdef KernelRequest request
    cdef _CsrMatrix queries
    cdef Py_ssize_t query_count
    cdef Scratch scratch
    cdef _SparseDistanceComputer computer
    cdef _SparseWorkspace workspace
    cdef SearchContext context
    cdef QueryState* state

    cdef inline int set_query(self, Py_ssize_t query_row, Py_ssize_t query_index) except -1 nogil:
        _set_filter_query(&self.workspace, &self.queries, query_row)
        _set_distance_query(&self.computer, &self.queries, query_row, self.workspace.query_reduced_norm)
        start_query(self.state, self.request, query_index)
        return 0


@cython.final
cdef class SparseIndex:
    """Call `build_segment` once for each segment, on any threads. After that only its cache changes.

    `metric_params` and `rows` are the SparseMetricParams and CsrArrays of knn_fast._search.backends.sparse. `row_ids`
    and `duplicate_offsets` are as in RowStorage, and the indexed row ids must ascend. Segment s holds the storage
    positions from `segment_offsets[s]` to `segment_offsets[s + 1]`. No row has more than `max_row_terms` values.
    """

    cdef _SparseMetricParams metric
    cdef _CsrMatrix rows  # by row id
    cdef RowStorage storage  # only `row_ids` and `duplicate_offsets` are set
    cdef double* reduced_norms  # by storage position; see _embed_sparse_vector
    cdef _Segment* segments
    cdef readonly Py_ssize_t segment_count
    cdef Py_ssize_t max_row_terms, max_segment_rows
    cdef dict sorted_blocks  # a cache; see _DisjointRowFilter
    cdef Py_ssize_t sorted_block_count
    cdef int64_t column_count
    cdef BufferOwner buffers
    cdef object keepalive

    def __init__(
        self, *, metric_params, rows, int64_t column_count, const int32_t[::1] row_ids,
        const int32_t[::1] duplicate_offsets, segment_offsets, Py_ssize_t max_row_terms,
    ):
        self.keepalive = metric_params, rows, row_ids, duplicate_offsets
        self.metric.kind = METRIC_KINDS[metric_params.kind]
        self.metric.bound_kind = _SPARSE_BOUND_KINDS[metric_params.bound]
        self.metric.divisor = metric_params.divisor
        self.metric.is_binarized = metric_params.is_binarized
        self.metric.typical_value = metric_params.typical_value
        if metric_params.factor is not None:
            self.metric.factor = <const double*>get_readonly_pointer(metric_params.factor)
        self.rows = _view_csr(rows)
        self.column_count = column_count
        self.storage.row_ids = &row_ids[0]
        self.storage.duplicate_offsets = get_optional_pointer(duplicate_offsets)
        self.segment_count = len(segment_offsets) - 1
        self.max_segment_rows = np.diff(segment_offsets).max()
        self.max_row_terms = max_row_terms
        if self.max_segment_rows > _POSTING_ROW_MASK + 1:
            raise ValueError(
                f"segment_offsets has a segment of {self.max_segment_rows} rows; the maximum is {_POSTING_ROW_MASK + 1}"
            )
        self.buffers = BufferOwner()
        self.reduced_norms = <double*>self.buffers.allocate((len(row_ids) + LANES) * sizeof(double))
        self.segments = <_Segment*>self.buffers.allocate(self.segment_count * sizeof(_Segment))
        self.sorted_blocks = {}
        cdef Py_ssize_t i
        for i in range(self.segment_count):
            self.segments[i].start_position = segment_offsets[i]
            self.segments[i].row_count = segment_offsets[i + 1] - segment_offsets[i]
            self.segments[i].first_block_index = self.sorted_block_count
            self.sorted_block_count += ceil_div(self.segments[i].row_count, _SORTED_BLOCK_ROWS)

    def build_segment(self, Py_ssize_t segment_index):
        cdef _Segment* segment = self.segments + segment_index
        cdef const int32_t* row_ids = self.storage.row_ids + segment.start_position
        cdef double* reduced_norms = self.reduced_norms + segment.start_position
        _build_segment(segment, &self.metric, &self.rows, row_ids, self.column_count, reduced_norms, self.buffers)

    cdef _DisjointRowFilter _create_disjoint_filter(self, Py_ssize_t max_query_terms, Scratch scratch) except *:
        cdef _DisjointRowFilter row_filter
        memset(&row_filter, 0, sizeof(_DisjointRowFilter))
        row_filter.metric = &self.metric
        row_filter.rows = &self.rows
        row_filter.row_ids = self.storage.row_ids
        row_filter.reduced_norms = self.reduced_norms
        row_filter.max_row_terms = self.max_row_terms
        row_filter.block_cache = <void*>self.sorted_blocks
        row_filter.block_count = self.sorted_block_count
        row_filter.scratch = <void*>scratch
        row_filter.query_summands = _create_sparse_vector(max_query_terms, scratch)
        row_filter.worst_distance = -INFINITY
        return row_filter

    cdef _SparseWorkspace _create_workspace(
        self, Py_ssize_t max_query_terms, RowStripe stripe, Scratch scratch
    ) except *:
        cdef _SparseWorkspace workspace
        cdef Py_ssize_t block_count = ceil_div(self.max_segment_rows, _SKIP_BLOCK_ROWS)
        cdef Py_ssize_t score_count = self.max_segment_rows + _SEGMENT_ROW_MULTIPLE
        workspace.metric = &self.metric
        workspace.segments = self.segments
        workspace.segment_count = self.segment_count
        workspace.disjoint_filter = self._create_disjoint_filter(max_query_terms, scratch)
        workspace.stripe = stripe
        workspace.oversampling = _MIN_OVERSAMPLING
        workspace.query_vector = _create_sparse_vector(max_query_terms, scratch)
        workspace.query_weights = <float*>scratch.allocate(max_query_terms * sizeof(float))
        workspace.sampled_bounds = <float*>scratch.allocate((block_count + 1) * LANES * sizeof(float))
        workspace.scores = <float*>scratch.allocate_zeros(score_count * sizeof(float))
        workspace.terms = _create_query_terms(max_query_terms, scratch)
        workspace.next_terms = _create_query_terms(max_query_terms, scratch)
        return workspace

    cdef double _get_distance_scale(self) noexcept:
        """Return the factor from the metric's distances to those between embeddings."""
        if self.metric.bound_kind == _COSINE_BOUND:
            return 1
        return self.metric.divisor / self.metric.typical_value ** (2 if self.metric.kind == SQEUCLIDEAN else 1)

    cdef _SparseSearch _create_search(self, KernelRequest request, queries, RowStripe stripe):
        cdef _SparseSearch search = _SparseSearch()
        cdef Scratch scratch = Scratch()
        search.scratch = scratch
        search.request = request
        search.queries = _view_csr(queries)
        search.query_count = len(queries.row_offsets) - 1
        cdef Py_ssize_t i, max_query_terms = 0
        for i in range(search.query_count):
            max_query_terms = max(max_query_terms, _get_term_count(&search.queries, i))
        search.computer = _create_sparse_distance_computer(
            &self.metric, &self.rows, self.reduced_norms, self.max_row_terms, max_query_terms, scratch
        )
        search.workspace = self._create_workspace(max_query_terms, stripe, scratch)
        cdef Py_ssize_t extra_capacity = _get_oversampling_capacity(_MAX_OVERSAMPLING)
        init_search_context(
            &search.context, request, &self.storage, _compute_sparse_distances, &search.computer,
            transform=QUADRATIC if self.metric.kind == EUCLIDEAN else PROPORTIONAL, is_l2=False,
            relative_tolerance_factor=_SPARSE_TOLERANCE_FACTOR, cross_term_factor=0, extra_capacity=extra_capacity,
            scratch=scratch,
        )
        search.state = create_query_states(&search.context, request, 1, scratch)
        search.state.distance_scale = self._get_distance_scale()
        search.workspace.base_capacity = search.context.candidate_capacity - extra_capacity
        return search

    def search(
        self, KernelRequest request not None, queries, ResultWriter writer not None, Py_ssize_t first_query_index=0,
        Py_ssize_t row_stripe=0, Py_ssize_t stripe_count=1,
    ):
        """Write the neighbors of the CSR rows `queries` to `writer`. Row i has the query index `first_query_index + i`.

        Only the segments `row_stripe`, `row_stripe + stripe_count` and so on are searched.
        """
        cdef _SparseSearch search = self._create_search(request, queries, RowStripe(row_stripe, stripe_count))
        cdef ResultBuffer* results = writer.get_buffer(request, search.query_count)
        cdef Py_ssize_t i
        with nogil:
            for i in range(search.query_count):
                search.set_query(i, first_query_index + i)
                _search_segments(search.state, &search.workspace)
                write_result(results, first_query_index + i, &search.state.collector)
        add_search_statistics(request, &search.context)

    def list_tied_rows(
        self, KernelRequest request not None, queries, Py_ssize_t start_pair, Py_ssize_t stop_pair,
        Py_ssize_t max_row_count,
    ):
        """List the rows at exactly each query's radius, by pair: query i and segment s are pair i * segment_count + s.

        Return the unsorted row ids, their offsets for each pair, and whether each pair lists the complement: those of
        the segment's qualifying rows that are not tied. No further pair is listed after `max_row_count` rows.
        """
        cdef _SparseSearch search = self._create_search(request, queries, RowStripe(0, 1))
        cdef RaggedWriter writer = RaggedWriter(stop_pair - start_pair)
        cdef ResultBuffer* results = writer.get_buffer(request, stop_pair - start_pair)
        cdef uint32_t* words = <uint32_t*>search.scratch.allocate(self.max_segment_rows // 8 + sizeof(uint32_t))
        is_complement = np.zeros(stop_pair - start_pair, bool)
        cdef uint8_t* complement_flags = <uint8_t*>get_writable_pointer(is_complement)
        cdef bint has_query_keys = request.conditions.key_count > 0  # then the qualifying rows depend on the query
        cdef Collector* collector = &search.state.collector
        cdef const _Segment* segment
        cdef Py_ssize_t pair, tied_count, pair_count = 0
        with nogil:
            for pair in range(start_pair, stop_pair):
                collector.count = 0
                if pair == start_pair or results.query_offsets[pair - start_pair] < max_row_count:
                    segment = self.segments + pair % self.segment_count
                    if pair == start_pair or segment == self.segments:
                        search.set_query(pair // self.segment_count, pair // self.segment_count)
                        _update_jaccard_threshold(search.state, &self.metric)
                    tied_count = _mark_tied_rows(search.state, segment, &search.workspace, words)
                    complement_flags[pair_count] = 2 * tied_count > segment.row_count and not has_query_keys
                    _collect_marked_rows(collector, &self.storage, segment, words, complement_flags[pair_count])
                    pair_count += 1
                write_result(results, pair, collector)
        add_search_statistics(request, &search.context)
        _, row_ids, offsets = writer.get_arrays()
        return row_ids, offsets[:pair_count + 1], is_complement[:pair_count]

    def list_segment_rows(self, KernelRequest request not None, Py_ssize_t segment_index):
        """Return the ids of a segment's qualifying rows, as `list_tied_rows` lists them. `request` has no keys."""
        cdef Scratch scratch = Scratch()
        cdef RaggedWriter writer = RaggedWriter(1)
        cdef ResultBuffer* results = writer.get_buffer(request, 1)
        cdef uint32_t* words = <uint32_t*>scratch.allocate_zeros(self.max_segment_rows // 8 + sizeof(uint32_t))
        cdef Collector collector
        request.init_collector(&collector, scratch)
        request.start_collector(&collector, 0)
        with nogil:
            _collect_marked_rows(&collector, &self.storage, self.segments + segment_index, words, is_complement=True)
            write_result(results, 0, &collector)
        return writer.get_arrays()[1]
