# DirectScan: the set-up of the filter for a batch, and the loop that takes its queries through it.

cdef enum:
    _MAX_DIRECT_COLUMNS = 1 << 14
    _MAX_DIRECT_GROUP_SIZE = 256
    _MIN_DIRECT_GROUP_SIZE = 32
    _ROWS_PER_DIRECT_GROUP_QUERY = 16  # loading a few rows again costs less than allocating more queries
    _MAX_DIRECT_GROUP_BYTES = 12 << 20
    _DIRECT_EXTRA_CAPACITY = 192 + _TRANSPOSED_ROWS  # candidates
    _DISTANCE_BATCH_SIZE = 64
    _FRAME_SAMPLE_SIZE = 3
    _NORM_SAMPLE_FACTOR = 8  # an inner product prunes a row only below this many times the largest sampled norm
    # Under L2, codes must repay their quantization, and the refinements that their looser bounds add.
    _MIN_CODE_QUERIES = 6
    _MIN_CODE_COLUMNS = 12
    _MIN_CODE_VALUES = 1 << 16
    _CODE_ROWS_PER_NEIGHBOR = 32
    _MAX_TRANSPOSED_WORDS = 64
    _TRANSPOSED_WORDS_PER_QUERY = 6
    _SMALL_GROUP_WORDS_PER_QUERY = 2
    _MIN_COMPUTE_BOUND_QUERIES = 8
    _SCANNED_PER_REFINED_ROW = 16  # with fewer, codes are too coarse for the rows
    # In sorted data, every row may be nearer than all earlier ones. So ranges are scanned in a scattered order, with a
    # step that is odd and near their maximum count over the golden ratio.
    _MAX_SCATTERED_RANGES = 64
    _RANGE_STEP = 39
    _MIN_RANGE_BYTES = 1 << 15

MAX_DIRECT_COLUMNS = _MAX_DIRECT_COLUMNS
DIRECT_METRIC_KINDS = frozenset(["euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "inner_product"])


class InvalidRowError(ValueError):
    """A training row holds NaN, infinity or a value above `max_magnitude`. The argument is the row's index."""


cdef void _compute_direct_distances(
    const QueryState* state, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    """The matrix has no padding, so its last rows take the general path, which reads nothing past their end."""
    cdef const RowStorage* storage = state.context.storage
    cdef const _RowSelection* selection = <const _RowSelection*>state.context.distance_computer
    cdef int32_t matrix_rows[_DISTANCE_BATCH_SIZE + D_LANES]
    cdef Py_ssize_t i, matrix_row, start, batch_count
    cdef bint has_last_rows = False
    for start from 0 <= start < count by _DISTANCE_BATCH_SIZE:
        batch_count = min(count - start, <Py_ssize_t>_DISTANCE_BATCH_SIZE)
        for i in range(batch_count):
            matrix_row = get_selected_index(selection.matrix_rows, positions[start + i])
            has_last_rows |= matrix_row >= selection.overreadable_count
            matrix_rows[i] = matrix_row if matrix_row < selection.overreadable_count else 0
        if selection.overreadable_count:
            compute_distances(storage, &state.query, matrix_rows, batch_count, distances + start)
    if has_last_rows:
        for i in range(count):
            matrix_row = get_selected_index(selection.matrix_rows, positions[i])
            if matrix_row >= selection.overreadable_count:
                distances[i] = compute_row_distance(storage, &state.query, matrix_row)


@cython.final
cdef class DirectMetric:
    """A copy of a knn_fast._metrics.params.MetricParams, of one of DIRECT_METRIC_KINDS on unscaled numeric columns."""

    cdef MetricParams params
    cdef BufferOwner buffers

    def __cinit__(self, spec):
        self.buffers = BufferOwner()
        self.params = read_metric_params(spec, self.buffers)


@cython.final
cdef class DirectScan:
    """Searches `rows` in place.

    If `selected_rows` is given, only those are read. They are int32 indices, and are returned as the int32 `row_ids`.
    The caller has checked that `metric` has their number of columns, which is from 1 to MAX_DIRECT_COLUMNS.
    """

    cdef RowStorage storage
    cdef _RowSelection selection
    cdef _TileFormat tile_format
    cdef double norm_limit  # for the inner product
    cdef Scratch buffers
    cdef object keepalive

    def __cinit__(self, rows, DirectMetric metric not None, selected_rows=None, row_ids=None):
        self.keepalive = rows, metric, selected_rows, row_ids
        self.buffers = Scratch()
        self.storage.rows = view_matrix(rows)
        cdef Py_ssize_t column_count = self.storage.rows.column_count
        self.storage.metric = metric.params
        self.selection = _RowSelection(NULL, self.storage.rows.row_count, _count_overreadable_rows(&self.storage.rows))
        if selected_rows is not None:
            self.selection.matrix_rows = <const int32_t*>get_readonly_pointer(selected_rows)
            self.selection.count = len(selected_rows)
            self.storage.row_ids = <const int32_t*>get_readonly_pointer(row_ids)
        self.tile_format.column_count = column_count
        self.tile_format.stride = (ceil_div(column_count, LANES) + 1) * LANES
        self.norm_limit = 1
        self._fit_frame()

    cdef int _fit_frame(self) except -1:
        """Center a norm's offsets on the median of three rows, which one outlier cannot move."""
        cdef Py_ssize_t i, j, position, stride = round_up_to_lanes(self.tile_format.stride)
        cdef Py_ssize_t column_count = self.tile_format.column_count
        cdef double* center = <double*>self.buffers.allocate_zeros((2 + _FRAME_SAMPLE_SIZE) * stride * sizeof(double))
        cdef float* float_center = <float*>(center + stride)
        cdef double* sample = center + 2 * stride
        cdef f64v first, second, third
        cdef double squared_norm, max_squared_norm = _MIN_TILE_SQUARED_NORM
        self.tile_format.center = center
        self.tile_format.float_center = float_center
        if self.storage.metric.kind == COSINE or self.selection.count == 0:
            return 0
        for i in range(_FRAME_SAMPLE_SIZE):
            position = (2 * i + 1) * self.selection.count // (2 * _FRAME_SAMPLE_SIZE)
            read_row(&self.storage.rows, get_selected_index(self.selection.matrix_rows, position), sample + i * stride)
        if self.storage.metric.kind == INNER_PRODUCT:
            for i in range(_FRAME_SAMPLE_SIZE):
                squared_norm = sum_squares(sample + i * stride, column_count)
                if max_squared_norm < squared_norm <= _MAX_TILE_SQUARED_NORM:
                    max_squared_norm = squared_norm
            self.norm_limit = sqrt(max_squared_norm) * <double>_NORM_SAMPLE_FACTOR
            return 0
        for j from 0 <= j < column_count by D_LANES:
            first, second, third = d_load(sample + j), d_load(sample + stride + j), d_load(sample + 2 * stride + j)
            d_store(center + j, d_max(d_min(first, second), d_min(d_max(first, second), third)))
        # A small offset must imply a valid value.
        if not sqrt(sum_squares(center, column_count)) <= self.storage.metric.max_magnitude[0] / 2:
            memset(center, 0, stride * sizeof(double))
        for j from 0 <= j < column_count by LANES:
            f_store(float_center + j, f_from_doubles(d_load(center + j), d_load(center + j + D_LANES)))
        return 0

    cdef int _init_filter(self, _DirectFilter* scan, Py_ssize_t group_size, Py_ssize_t k, Scratch scratch) except -1:
        cdef bint has_few_rows
        cdef MetricKind kind = self.storage.metric.kind
        cdef Py_ssize_t column_count = self.tile_format.column_count, stride = self.tile_format.stride
        memset(scan, 0, sizeof(_DirectFilter))
        scan.storage = &self.storage
        scan.selection = self.selection
        scan.tile_format = self.tile_format
        scan.comparison = _CODE_PRODUCT
        if kind == MANHATTAN or kind == CHEBYSHEV:
            scan.comparison = _ABSOLUTE_DIFFERENCE if kind == MANHATTAN else _MAX_DIFFERENCE
        elif kind == EUCLIDEAN or kind == SQEUCLIDEAN:
            has_few_rows = (self.selection.count - _CODE_ROWS_PER_NEIGHBOR * k) * column_count < _MIN_CODE_VALUES
            if group_size < _MIN_CODE_QUERIES or column_count < _MIN_CODE_COLUMNS or has_few_rows:
                scan.comparison = _SQUARED_DIFFERENCE
        scan.code_word_count = ceil_div(column_count, 2)
        cdef Py_ssize_t word_count = scan.code_word_count if scan.comparison == _CODE_PRODUCT else column_count
        # Each query saves a horizontal sum. A small group is limited by memory, which a long block overlaps less well.
        cdef Py_ssize_t words_per_query = _TRANSPOSED_WORDS_PER_QUERY
        if group_size < _MIN_COMPUTE_BOUND_QUERIES:
            words_per_query = _SMALL_GROUP_WORDS_PER_QUERY
        cdef bint is_short = word_count <= min(words_per_query * group_size + 1, _MAX_TRANSPOSED_WORDS)
        scan.is_transposed = is_short or kind == CHEBYSHEV
        if not scan.is_transposed:
            scan.code_word_count = ceil_div(scan.code_word_count, LANES) * LANES
        cdef double rounding_error = (column_count // LANES + 64) * 2.0 ** -23
        scan.round_down_factor = 1 - rounding_error
        scan.product_margin = _bound_code_error(column_count, rounding_error) * <double>_CODE_NORM * <double>_CODE_NORM

        cdef Py_ssize_t padded_group_size = ceil_div(group_size, LANES) * LANES
        cdef Py_ssize_t tile_size = LANES * stride, group_word_count = padded_group_size * stride
        cdef Py_ssize_t transposed_size = column_count * _TRANSPOSED_ROWS if scan.is_transposed else 0
        scan.offsets = <float*>scratch.allocate_zeros((tile_size + group_word_count + transposed_size) * sizeof(float))
        scan.query_offsets = scan.offsets + tile_size
        scan.transposed_words = scan.query_offsets + group_word_count
        scan.codes = <float*>scratch.allocate((3 * tile_size + group_word_count + 2 * group_size) * sizeof(float))
        scan.converted_rows = <double*>(scan.codes + tile_size)
        scan.query_codes = scan.codes + 3 * tile_size
        scan.query_terms = <_ProductTerms*>(scan.query_codes + group_word_count)
        return 0

    cdef void _set_query_bounds(
        self, _DirectFilter* scan, Py_ssize_t query_index, float squared_norm, double norm
    ) noexcept nogil:
        """Set the terms that relate a query's bounds to its distances."""
        cdef MetricKind kind = self.storage.metric.kind
        cdef QueryState* state = scan.states + query_index
        cdef double factor = -2 / (<double>_CODE_NORM * <double>_CODE_NORM)
        state.embedding_error = 0
        if kind == COSINE:
            state.distance_scale = 2
            scan.query_terms[query_index] = _ProductTerms(2, factor)
        elif kind == INNER_PRODUCT:
            state.distance_scale = 2 / (norm * self.norm_limit)
            scan.query_terms[query_index] = _ProductTerms(2, factor / self.norm_limit)
        else:
            state.distance_scale = 1
            state.embedding_error = 2.0 ** -44 * norm * norm
            if kind == MANHATTAN:  # an L1 norm is at most sqrt(column_count) times the L2 norm
                state.embedding_error *= self.tile_format.column_count
            scan.query_terms[query_index] = _ProductTerms(squared_norm * scan.round_down_factor, factor * norm)

    cdef void _load_query_tile(self, _DirectFilter* scan, Py_ssize_t start) noexcept nogil:
        """Write the offsets, codes and terms of up to LANES queries, from `start` in the group."""
        cdef const double* values[LANES]
        cdef float squared_norms[LANES]
        cdef float norms[LANES]
        cdef Py_ssize_t i, stride = self.tile_format.stride
        cdef float* offsets = scan.query_offsets + start * stride
        for i in range(LANES):
            values[i] = scan.states[min(start + i, scan.query_count - 1)].query.values
        f_store(squared_norms, _write_offsets(self.tile_format, values, offsets))
        f_store(norms, _get_clamped_norms(f_load(squared_norms)))
        cdef uint32_t bounded_mask = _find_bounded_lanes(&self.storage.metric, f_load(squared_norms))
        for i in range(LANES):
            if not bounded_mask >> i & 1:
                _clear_tile_row(&self.tile_format, offsets, i)
                squared_norms[i] = 0
            if start + i < scan.query_count:
                self._set_query_bounds(scan, start + i, squared_norms[i], norms[i])
                if not bounded_mask >> i & 1:  # every row is refined
                    scan.states[start + i].embedding_error = INFINITY
        if scan.comparison == _CODE_PRODUCT:
            _write_codes(stride, scan.code_word_count, offsets, f_load(norms), scan.query_codes + start * stride)

    cdef int _start_queries(
        self, _DirectFilter* scan, KernelRequest request, const Matrix* queries, Py_ssize_t start
    ) except -1 nogil:
        cdef const MetricParams* metric = &self.storage.metric
        cdef QueryVector* query
        cdef Py_ssize_t i
        for i in range(scan.query_count):
            query = &scan.states[i].query
            if not read_query(metric, queries, start + i, query):
                with gil:
                    raise InvalidQueryError(start + i)
            if is_angular(metric):
                query.squared_norm = prepare_angular_vector(metric, query.values)
        for i from 0 <= i < scan.query_count by LANES:
            self._load_query_tile(scan, i)
        for i in range(scan.query_count):
            start_query(scan.states + i, request, start + i)
        return 0

    cdef int _filter_scattered_ranges(self, _DirectFilter* scan, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef SearchContext* context = scan.states.context
        cdef Py_ssize_t i, range_start, range_count = _MAX_SCATTERED_RANGES
        cdef int64_t refined_count
        while range_count > 1 and (stop - start) * self.storage.rows.row_bytes < range_count * _MIN_RANGE_BYTES:
            range_count //= 2
        cdef Py_ssize_t range_rows = ceil_div(stop - start, range_count * _TRANSPOSED_ROWS) * _TRANSPOSED_ROWS
        cdef Py_ssize_t max_refined_count = range_rows // _SCANNED_PER_REFINED_ROW + 2 * context.effective_k
        scan.next_range_start = start
        for i in range(range_count):
            range_start = scan.next_range_start
            scan.range_stop = min(range_start + range_rows, stop)
            scan.next_range_start = min(start + (i + 1) * _RANGE_STEP % range_count * range_rows, stop)
            refined_count = context.refined_count
            _filter_rows(scan, range_start, scan.range_stop)
            if context.is_l2 and context.refined_count - refined_count > scan.query_count * max_refined_count:
                scan.comparison = _SQUARED_DIFFERENCE  # its error is relative to the distance, and not to the norms
        return 0

    cdef int _init_context(self, SearchContext* context, KernelRequest request, Scratch scratch) except -1:
        cdef MetricKind kind = self.storage.metric.kind
        cdef DistanceTransform transform = PROPORTIONAL
        if kind == EUCLIDEAN or kind == INNER_PRODUCT:
            transform = QUADRATIC if kind == EUCLIDEAN else AFFINE
        cdef double tolerance = 1 + 2.0 ** -18 + (self.tile_format.column_count + 16) * 2.0 ** -22
        return init_search_context(
            context, request, &self.storage, _compute_direct_distances, &self.selection, transform,
            kind == EUCLIDEAN or kind == SQEUCLIDEAN, tolerance, 2.0 ** 19, _DIRECT_EXTRA_CAPACITY, scratch,
        )

    cdef Py_ssize_t _get_group_size(self, Py_ssize_t query_count, Py_ssize_t k) noexcept:
        # Approximately: a query's candidates and collector, and its values, offsets and codes.
        cdef Py_ssize_t query_bytes = 4096 + 128 * k + 16 * self.tile_format.stride
        cdef Py_ssize_t size = self.selection.count // _ROWS_PER_DIRECT_GROUP_QUERY
        size = max(size, <Py_ssize_t>_MIN_DIRECT_GROUP_SIZE)
        size = min(size, <Py_ssize_t>_MAX_DIRECT_GROUP_SIZE, _MAX_DIRECT_GROUP_BYTES // query_bytes + 1)
        return ceil_div(query_count, ceil_div(query_count, size))

    def search(
        self, KernelRequest request not None, queries, ResultWriter writer not None, Py_ssize_t start, Py_ssize_t stop,
        double stripe_start=0, double stripe_stop=1,
    ):
        """Search for the queries `start:stop` in a stripe of the rows, and write their neighbors.

        `stripe_start` and `stripe_stop` are fractions of the row count.
        An invalid value raises InvalidQueryError or InvalidRowError.
        """
        if start == stop:
            return
        cdef Scratch scratch = Scratch()
        cdef Matrix query_matrix = view_matrix(queries)
        cdef ResultBuffer* results = writer.get_buffer(request, stop - start)
        cdef Py_ssize_t i, group_start, group_size = self._get_group_size(stop - start, request.k)
        cdef SearchContext context
        cdef _DirectFilter scan
        self._init_context(&context, request, scratch)
        self._init_filter(&scan, group_size, request.k, scratch)
        scan.states = create_query_states(&context, request, group_size, scratch)
        cdef Py_ssize_t stride = round_up_to_lanes(self.tile_format.column_count)
        cdef double* values = <double*>scratch.allocate_zeros((group_size + 2) * stride * sizeof(double))
        for i in range(group_size):
            scan.states[i].query.values = values + i * stride
            scan.states[i].query.temp_buffer = values + group_size * stride
        cdef Py_ssize_t first_row = <Py_ssize_t>(self.selection.count * stripe_start)
        cdef Py_ssize_t stop_row = <Py_ssize_t>(self.selection.count * stripe_stop)
        with nogil:
            for group_start from start <= group_start < stop by group_size:
                scan.query_count = min(group_size, stop - group_start)
                self._start_queries(&scan, request, &query_matrix, group_start)
                scan.has_tight_bounds = scan.comparison != _CODE_PRODUCT
                self._filter_scattered_ranges(&scan, first_row, stop_row)
                if scan.has_tight_bounds:
                    for i in range(scan.query_count):
                        _prune_by_tight_bounds(scan.states + i)
                finalize_queries(scan.states, scan.query_count)
                for i in range(scan.query_count):
                    write_result(results, group_start + i, &scan.states[i].collector)
        add_search_statistics(request, &context)
