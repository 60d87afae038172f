# ScanIndex: a filter over scalar-quantized rows, either flat or in inverted lists (faiss: IndexScalarQuantizer and
# IndexIVFScalarQuantizer). Lists are pruned only by their bounding box or ball, so the search stays exact. With those
# bounds it serves as the KD-tree or ball tree for high-dimensional data.

cdef enum:
    # An integer total, with its error terms, must stay below 2**31. These limit dims * max_code for SAD, whose codes
    # differ by up to 2 * max_code, and dims * max_code**2 for DOT.
    _MAX_SAD_CODE_SUM = (1 << 30) - 1
    _MAX_DOT_TOTAL = 1 << 28
    _MAX_SAD_CODE = 127
    _NORM_ROUNDING_COUNT = 64  # float32 roundings in a norm, in addition to one for each vector that is summed
    _BUILD_BATCH_FLOATS = 1024  # so that a batch of rows stays in the L1 cache

    _MIN_SCAN_GROUP_SIZE = 32
    _MAX_SCAN_GROUP_SIZE = 512
    _SCAN_GROUP_MULTIPLE = 8  # a multiple of TILE_QUERIES in every variant
    _CODE_BYTES_PER_GROUP_QUERY = 1 << 15
    _ROW_BYTES_PER_GROUP_QUERY = 1 << 16
    _MIN_LONG_ROW_BYTES = 2048
    _MIN_QUERIES_PER_LONG_ROW = 3
    _QUERIES_PER_BLOCKED_ROW = 32
    _MAX_BLOCKED_GROUP_SIZE = 128
    _MAX_GROUP_COORDINATE_BYTES = 12 << 20
    _MAX_BYTES_PER_QUERY_COORDINATE = 32

    # The masked scan is the faster one for a group of this many queries, if the embedding is loose or long.
    _MIN_MASKED_GROUP_SIZE = 16
    _MIN_MASKED_CHEBYSHEV_COLUMNS = 12
    _MIN_MASKED_ONE_HOT_DIMS = 64
    _MIN_MASKED_DIMS_PER_COLUMN = 4

    _RESIDUAL_THRESHOLD_RATIO = 32  # a squared residual norm above threshold / this makes upper bounds loose


cdef inline void _swap_states(QueryState* first, QueryState* second) noexcept nogil:
    cdef QueryState copy = first[0]
    first[0] = second[0]
    second[0] = copy


cdef bint _prefers_masked_scan(FilterSpace space) except -1:
    """The L2 bound of the Chebyshev distance is loose, and a category with many values takes many coordinates."""
    cdef Py_ssize_t column_count = space.metric.column_count
    if space.has_projection or not is_masked_scan_useful(space):
        return False
    if space.metric.kind == CHEBYSHEV and column_count >= _MIN_MASKED_CHEBYSHEV_COLUMNS:
        return True
    return space.dims >= _MIN_MASKED_ONE_HOT_DIMS and space.dims >= _MIN_MASKED_DIMS_PER_COLUMN * column_count


cdef class ScanIndex(DenseIndex):
    """Each index partition is one inverted list.

    The first eight arguments are those of DenseIndex. `has_box_bounds` stores a bounding box for each list.
    `needs_rotation` applies a Hadamard rotation before quantization. With `has_shared_center`, all lists use one center
    and none is pruned. `is_norm_sorted` builds norm buckets; it requires a shared center and a non-binary L2 embedding.
    `max_residual_norms` holds the largest residual norm in each list. With `masks_all_queries`, the masked scan takes
    every query, and not only those with NaN; it requires a linear embedding. `uses_int16_codes` applies to a
    non-binary L2 embedding without norm buckets, and replaces the rotation.
    """

    cdef _QuantizedRows rows
    cdef Py_ssize_t list_count, code_bytes
    cdef _InvertedList merged_list  # the row count and the maxima of all lists
    cdef bint uses_shared_refinement
    cdef Py_ssize_t min_masked_group_size  # the masked scan takes all queries of a group of at least this size

    def __init__(
        self, *, FilterSpace space, source_rows, projected_rows, stored_rows, row_ids, partition_offsets,
        bint has_ball_bounds, bint uses_small_k_refinement, bint has_box_bounds, bint needs_rotation,
        bint has_shared_center, bint is_norm_sorted, bint uses_shared_refinement, const float[::1] max_residual_norms,
        bint masks_all_queries, bint uses_int16_codes,
    ):
        DenseIndex.__init__(
            self, space=space, source_rows=source_rows, projected_rows=projected_rows, stored_rows=stored_rows,
            row_ids=row_ids, partition_offsets=partition_offsets, has_ball_bounds=has_ball_bounds,
            uses_small_k_refinement=uses_small_k_refinement,
        )
        cdef float bit_step = space.embedding_spec.bit_distance
        self.list_count = self.partition_offsets.shape[0] - 1
        self.uses_shared_refinement = uses_shared_refinement
        self.max_residual_norm = np.max(max_residual_norms)
        self.min_masked_group_size = INT32_MAX
        if masks_all_queries or _prefers_masked_scan(space):
            self.min_masked_group_size = 1 if masks_all_queries else _MIN_MASKED_GROUP_SIZE
        # A bit-sliced scan is so much faster than the masked scan that it keeps its queries despite the looser bound.
        self.masks_missing = not bit_step and space.embedding_spec.max_missing_contribution.any()
        self.masks_missing |= self.min_masked_group_size < INT32_MAX
        self.consumes_coordinates = has_shared_center
        self.rows.has_shared_center = has_shared_center
        self._choose_quantizer(bit_step != 0, uses_int16_codes and not is_norm_sorted)
        if needs_rotation and not self.rows.has_int16_codes:
            self.rows.random_signs = _create_random_signs(space.dims, self.buffers)
        cdef Py_ssize_t tile_count = self._create_lists(max_residual_norms, bit_step)
        self._allocate_tiles(tile_count, has_box_bounds, is_norm_sorted)
        if has_shared_center:
            self._fit_shared_quantizer()

    cdef void _choose_quantizer(self, bint is_binary, bint uses_int16_codes) noexcept:
        cdef _QuantizedRows* rows = &self.rows
        cdef Py_ssize_t dims = self.space.dims
        rows.dims = dims
        rows.is_l2 = self.space.embedding.is_l2
        rows.round_down_factor = 1 - (dims // LANES + _NORM_ROUNDING_COUNT) * 2.0 ** -23
        rows.round_up_factor = 1 / rows.round_down_factor
        rows.word_count = ceil_div(dims, _CODE_WORD_BYTES)
        rows.tiles_per_block = 1
        rows.max_code = min(<Py_ssize_t>_MAX_SAD_CODE, _MAX_SAD_CODE_SUM // dims)
        if is_binary:
            rows.quantizer = _BITS
            rows.word_count = ceil_div(_get_bit_block_vector_count(dims), 8 * _CODE_WORD_BYTES)  # a vector is a bit
            rows.tiles_per_block = _BIT_BLOCK_TILES
        elif rows.is_l2:
            rows.quantizer = _DOT
            rows.max_code = min(<int>CODE_MAX, <int>sqrt(<double>_MAX_DOT_TOTAL / dims))
            rows.has_int16_codes = uses_int16_codes and dims <= MAX_INT16_DIMS
            if rows.has_int16_codes:
                rows.word_count = ceil_div(2 * dims, _CODE_WORD_BYTES)
        else:
            rows.quantizer = _SAD

    cdef Py_ssize_t _create_lists(self, const float[::1] max_residual_norms, float bit_step) except -1:
        """Assign each list its rows and tiles, and return the number of tiles."""
        cdef _InvertedList* lists = <_InvertedList*>self.buffers.allocate(self.list_count * sizeof(_InvertedList))
        cdef Py_ssize_t i, tile_count = 0, tiles_per_block = self.rows.tiles_per_block
        memset(lists, 0, self.list_count * sizeof(_InvertedList))
        for i in range(self.list_count):
            lists[i].start_position = self.partition_offsets[i]
            lists[i].row_count = self.partition_offsets[i + 1] - self.partition_offsets[i]
            lists[i].first_tile = tile_count
            lists[i].max_residual_norm = max_residual_norms[i]
            lists[i].quantization_step = bit_step
            tile_count += ceil_div(lists[i].row_count, TILE_ROWS * tiles_per_block) * tiles_per_block
        self.rows.lists = lists
        return tile_count

    cdef int _allocate_tiles(self, Py_ssize_t tile_count, bint has_box_bounds, bint is_norm_sorted) except -1:
        cdef _QuantizedRows* rows = &self.rows
        cdef Py_ssize_t padded_dims = round_up_to_lanes(rows.dims)
        cdef Py_ssize_t center_count = 1 if rows.has_shared_center else self.list_count
        self.code_bytes = tile_count * rows.word_count * _TILE_WORD_BYTES
        rows.centers = <double*>self.buffers.allocate(center_count * padded_dims * sizeof(double))
        if has_box_bounds:
            rows.boxes = <float*>self.buffers.allocate(self.list_count * 2 * padded_dims * sizeof(float))
        rows.codes = <uint8_t*>self.buffers.allocate(self.code_bytes)
        rows.row_corrections = <float*>self.buffers.allocate(tile_count * _TILE_CORRECTION_COUNT * sizeof(float))
        if rows.quantizer == _DOT:
            rows.row_norms = <float*>self.buffers.allocate(tile_count * TILE_ROWS * sizeof(float))
        if is_norm_sorted:
            rows.norm_buckets = <_NormBucket*>self.buffers.allocate(tile_count * sizeof(_NormBucket))
        return 0

    cdef int _fit_shared_quantizer(self) except -1:
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = self.create_row_reader(scratch)
        cdef double* center_workspace = allocate_center_workspace(self.rows.dims, scratch)
        cdef Py_ssize_t i, row_count = self.partition_offsets[self.list_count]
        _fit_list_quantizer(&self.rows, 0, &reader, self.storage.row_ids, row_count, center_workspace)
        for i in range(1, self.list_count):
            self.rows.lists[i].quantization_step = self.rows.lists[0].quantization_step
        return 0

    def build_partition(self, Py_ssize_t partition):
        """Quantize and store the rows of one list. Different lists may be built on different threads."""
        cdef _QuantizedRows* rows = &self.rows
        cdef _InvertedList* inverted_list = rows.lists + partition
        cdef Py_ssize_t start, count, row_count = inverted_list.row_count, stride = round_up_to_lanes(rows.dims)
        cdef Py_ssize_t batch_size = min(1 + _BUILD_BATCH_FLOATS // stride, <Py_ssize_t>_MAX_QUANTIZE_BATCH_SIZE // 2)
        if rows.norm_buckets != NULL:
            batch_size = TILE_ROWS
        cdef Py_ssize_t bit_vector_count = _get_bit_block_vector_count(rows.dims)
        cdef Py_ssize_t pending_lane_bytes = round_up_to_lanes(bit_vector_count) * sizeof(uint32_t)
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = self.create_row_reader(scratch)
        cdef double* center_workspace = allocate_center_workspace(rows.dims, scratch)
        cdef float* offsets = <float*>scratch.allocate_zeros(batch_size * stride * sizeof(float))
        cdef Py_ssize_t code_bytes = batch_size * round_up_to_lanes(_get_query_code_bytes(rows))
        cdef uint8_t* codes = <uint8_t*>scratch.allocate_zeros(max(code_bytes, pending_lane_bytes))
        cdef int32_t* row_ids = <int32_t*>self.storage.row_ids + inverted_list.start_position
        with nogil:
            if not rows.has_shared_center:
                _fit_list_quantizer(rows, partition, &reader, row_ids, row_count, center_workspace)
            if rows.norm_buckets != NULL:
                _sort_rows_by_norm(rows, &reader, row_ids, row_count, offsets, scratch)
            _init_list_padding(rows, inverted_list)
            for start from 0 <= start < row_count by batch_size:
                count = min(batch_size, row_count - start)
                _quantize_rows(rows, partition, &reader, row_ids, start, count, offsets, codes)
                self.store_rows(inverted_list.start_position + start, count)
        if not reader.is_lossless or rows.quantizer == _BITS:
            self.error_model.preserves_order = False

    def finish_build(self, duplicate_offsets):
        cdef _InvertedList inverted_list
        cdef _InvertedList* merged = &self.merged_list
        for inverted_list in self.rows.lists[:self.list_count]:
            merged.row_count += inverted_list.row_count
            merged.max_norm = max(merged.max_norm, inverted_list.max_norm)
            merged.max_quantization_error = max(merged.max_quantization_error, inverted_list.max_quantization_error)
        self.max_row_norm = _bound_row_norms(&self.rows, self.list_count)
        DenseIndex.finish_build(self, duplicate_offsets)

    cdef bint supports_substitutes(self) noexcept:
        """The masked scan reads the query itself."""
        return self.min_masked_group_size == INT32_MAX and DenseIndex.supports_substitutes(self)

    cpdef Py_ssize_t get_group_size(self, Py_ssize_t k):
        """A larger group reads the codes less often; a smaller one keeps its queries' state in the cache."""
        cdef Py_ssize_t group_size = self.code_bytes // _CODE_BYTES_PER_GROUP_QUERY
        group_size = max(group_size, <Py_ssize_t>_MIN_SCAN_GROUP_SIZE)
        if self.uses_shared_refinement:
            group_size = max(group_size, self._get_shared_refinement_group_size(k))
        # If rows are imputed, queries probably have NaN too.
        if self.min_masked_group_size < INT32_MAX or self.space.embedding.imputed_values != NULL:
            group_size = _MAX_SCAN_GROUP_SIZE  # the masked scan converts each row once for each group
        group_size = min(group_size, <Py_ssize_t>_MAX_SCAN_GROUP_SIZE)
        if self.rows.norm_buckets == NULL:
            group_size -= group_size % _SCAN_GROUP_MULTIPLE
        else:
            group_size -= group_size % TILE_ROWS
        return self._limit_group_size(group_size)

    cdef Py_ssize_t _limit_group_size(self, Py_ssize_t group_size) noexcept:
        """Chunks are sized by the column count, but one-hot encoding can give far more coordinates than columns."""
        cdef Py_ssize_t bytes_per_query = _MAX_BYTES_PER_QUERY_COORDINATE * self.space.embedding.dims
        return min(group_size, max(_MAX_GROUP_COORDINATE_BYTES // bytes_per_query, <Py_ssize_t>TILE_QUERIES))

    cdef Py_ssize_t _get_shared_refinement_group_size(self, Py_ssize_t k) noexcept:
        """Return a group size at which several queries refine each row, or 0 if that would not be faster."""
        cdef Py_ssize_t row_count = self.storage.rows.row_count, row_bytes = self.storage.rows.row_bytes
        cdef Py_ssize_t group_size = 0
        # Long rows of a large table are read from memory, so refinement gains if a group needs each several times.
        cdef Py_ssize_t long_row_size = row_count * row_bytes // _ROW_BYTES_PER_GROUP_QUERY
        long_row_size = min(long_row_size, <Py_ssize_t>_MAX_SCAN_GROUP_SIZE)
        if row_bytes >= _MIN_LONG_ROW_BYTES and long_row_size > _MAX_SCAN_GROUP_SIZE // 2:
            if long_row_size * k >= _MIN_QUERIES_PER_LONG_ROW * row_count:
                group_size = long_row_size
        # With a large k, many pairs of a block share one conversion of each row to float64.
        cdef Py_ssize_t blocked_size
        if _QUERIES_PER_BLOCKED_ROW * k >= row_count and supports_blocked_refinement(&self.storage):
            blocked_size = min(_QUERIES_PER_BLOCKED_ROW * row_count // k, <Py_ssize_t>_MAX_BLOCKED_GROUP_SIZE)
            group_size = max(group_size, blocked_size)
        return group_size

    cdef void* create_workspace(
        self, QueryState* states, Py_ssize_t group_size, RowStripe stripe, Scratch scratch
    ) except NULL:
        cdef _ScanWorkspace* workspace = <_ScanWorkspace*>scratch.allocate_zeros(sizeof(_ScanWorkspace))
        cdef Py_ssize_t dims = self.rows.dims, effective_k = states.context.effective_k
        cdef Py_ssize_t padded_group_size = group_size + TILE_QUERIES
        cdef Py_ssize_t offset_count = min(group_size, <Py_ssize_t>EMBED_BATCH_SIZE) * round_up_to_lanes(dims)
        cdef Py_ssize_t microkernel_query_count = TILE_QUERIES if group_size > 1 else 1
        _create_scan_states(states, group_size, scratch)
        if self.rows.quantizer == _BITS:
            workspace.code_stride = (dims + _ADDER_BATCH_SIZE) * sizeof(Py_ssize_t)
        else:
            workspace.code_stride = round_up_to_lanes(_get_query_code_bytes(&self.rows))
        workspace.queries = <_QuantizedQuery*>scratch.allocate_zeros(padded_group_size * sizeof(_QuantizedQuery))
        workspace.query_codes = <uint8_t*>scratch.allocate_zeros(padded_group_size * workspace.code_stride)
        workspace.offsets = <float*>scratch.allocate_zeros(offset_count * sizeof(float))
        workspace.survivors = <_SurvivingTiles*>scratch.allocate(microkernel_query_count * sizeof(_SurvivingTiles))
        workspace.deferred_counts = <Py_ssize_t*>scratch.allocate(group_size * sizeof(Py_ssize_t))
        workspace.stripe = stripe
        workspace.group_size = group_size
        # A norm bucket's upper bound is that of an unknown row, which a row filter might reject.
        cdef bint may_use_buckets = self.rows.norm_buckets != NULL and not states.context.has_conditions
        if may_use_buckets and stripe.count == 1 and _should_use_scan_packet(group_size):
            if should_use_norm_buckets(self.merged_list.row_count, dims, effective_k):
                workspace.packets = _create_scan_packet_workspace(
                    &self.rows, self.merged_list, group_size, effective_k, scratch
                )
        return workspace

    cdef void consume_coordinates(
        self, QueryState* states, Py_ssize_t start, Py_ssize_t count, void* workspace
    ) noexcept nogil:
        _quantize_query_batch(self.rows, <_ScanWorkspace*>workspace, states, start, count)

    cdef int search_group(self, QueryState* states, Py_ssize_t count, void* workspace) except -1 nogil:
        cdef Py_ssize_t q
        if self.masks_missing:
            for q in range(count):
                if self._needs_masked_scan(states + q, count):
                    return self._search_split_group(<_ScanWorkspace*>workspace, states, count)
        return self._run_quantized_scan(<_ScanWorkspace*>workspace, states, count)

    cdef bint _needs_masked_scan(self, const QueryState* state, Py_ssize_t group_size) noexcept nogil:
        return group_size >= self.min_masked_group_size or _lacks_maskable_value(&self.space.embedding, &state.query)

    cdef int _search_split_group(self, _ScanWorkspace* workspace, QueryState* states, Py_ssize_t count) except -1 nogil:
        """Move the queries of the quantized scan to the front, run both scans, and restore the order."""
        cdef Py_ssize_t q, quantized_count = 0, code_stride = workspace.code_stride
        cdef uint8_t* codes = workspace.query_codes
        if workspace.masked_scan == NULL:
            workspace.masked_scan = _create_masked_list_scan(
                create_masked_scan(
                    self.space, &self.error_model, workspace.group_size, <Scratch>states.collector.scratch
                ),
                &self.rows, self.has_ball_bounds, workspace.group_size, <Scratch>states.collector.scratch,
            )
        cdef _MaskedListScan* scan = workspace.masked_scan
        for q in range(count):
            if self._needs_masked_scan(states + q, count):
                continue
            _swap_states(states + quantized_count, states + q)
            if self.consumes_coordinates and quantized_count < q:  # the query is already quantized
                memcpy(codes + quantized_count * code_stride, codes + q * code_stride, code_stride)
                workspace.queries[quantized_count] = workspace.queries[q]
                workspace.queries[quantized_count].state = states + quantized_count
            scan.original_indices[quantized_count] = q
            quantized_count += 1
        if quantized_count:
            self._run_quantized_scan(workspace, states, quantized_count)
        _run_masked_scan(scan, states + quantized_count, count - quantized_count, self.list_count, workspace.stripe)
        for q in reversed(range(quantized_count)):
            _swap_states(states + q, states + scan.original_indices[q])
        return 0

    cdef int _run_quantized_scan(
        self, _ScanWorkspace* scan_workspace, QueryState* states, Py_ssize_t count
    ) except -1 nogil:
        cdef Py_ssize_t q
        if scan_workspace.packets != NULL and _should_use_scan_packet(count):
            return _scan_with_packets(scan_workspace, states, count)
        for q in range(count):
            _reset_scan_state(states + q)
        self._scan_lists(scan_workspace, states, count)
        for q in range(count):
            _update_threshold_from_slots(states + q)
            prune_candidates(states + q)
        if self.uses_shared_refinement:
            _refine_shared_candidates(scan_workspace, states, count, self.rows.has_int16_codes)
        return 0

    cdef int _scan_lists(self, _ScanWorkspace* workspace, QueryState* states, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t list_index
        if states[0].assigned_partition >= 0:
            self._probe_assigned_lists(workspace, states, count)
        for list_index from workspace.stripe.index <= list_index < self.list_count by workspace.stripe.count:
            if self.rows.has_shared_center:
                _scan_list(&self.rows, self.rows.lists + list_index, workspace, count)
            else:
                _probe_list(&self.rows, list_index, self.has_ball_bounds, False, workspace, states, count)
        return 0

    cdef int _probe_assigned_lists(
        self, _ScanWorkspace* workspace, QueryState* states, Py_ssize_t count
    ) except -1 nogil:
        """Scan each query's assigned list first, to get a threshold that prunes the other lists."""
        cdef Py_ssize_t q, list_index
        cdef QueryState* state
        cdef bint has_large_residual
        for list_index from workspace.stripe.index <= list_index < self.list_count by workspace.stripe.count:
            _probe_list(&self.rows, list_index, self.has_ball_bounds, True, workspace, states, count)
        for q in range(count):
            state = states + q
            _update_threshold_from_slots(state)
            has_large_residual = _RESIDUAL_THRESHOLD_RATIO * state.residual_norm * state.residual_norm > state.threshold
            if has_large_residual or not state.preserves_order:
                refine_best_candidates(state)
        return 0
