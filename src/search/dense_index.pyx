# The base class of the dense indexes: the stored rows, and the loop that takes a chunk of queries through
# embedding, filtering (the subclass's `search_group`) and refinement.

cdef enum:
    EMBED_BATCH_SIZE = 16
    _MIN_EXTRA_CAPACITY = 96  # candidates
    _LONG_ROW_BYTES = 512

cdef struct RowStripe:
    # One thread's part of the index: partitions `index`, `index + count`, `index + 2 * count`...
    Py_ssize_t index, count


cdef void _compute_dense_distances(
    const QueryState* state, int32_t* positions, Py_ssize_t count, double* distances
) noexcept nogil:
    compute_distances(state.context.storage, &state.query, positions, count, distances)


cdef inline Py_ssize_t _balance_group_size(Py_ssize_t query_count, Py_ssize_t max_group_size) noexcept:
    """Make the groups as equal as whole tiles allow, because a small last group costs a full pass over the index."""
    if query_count <= max_group_size:
        return query_count
    cdef Py_ssize_t group_count = ceil_div(query_count, max_group_size)
    return min(max_group_size, ceil_div(query_count, group_count * TILE_ROWS) * TILE_ROWS)


cdef double _compute_relative_tolerance_factor(Py_ssize_t dims, double embedding_relative_error) noexcept:
    """Return a factor that covers all rounding errors that are proportional to a reduced distance."""
    # A float32 sum of `dims` terms is off by less than dims * 2**-24 of itself. Four times that also covers the
    # rounding of each term: its difference and its square.
    cdef double summation_error = dims * 2.0 ** -22
    # A displacement e is separated from a distance d by (d + e)**2 <= (1 + r) d**2 + (1 + 1 / r) e**2, with
    # r = 2**-18. That is done twice: for the rounding to a local frame, and for the embedding (get_query_error).
    cdef double cross_term_error = 2 * 2.0 ** -18
    # The embedding's displacement has a part of `embedding_relative_error` times d, and reduced L2 distances are
    # squares.
    cdef double embedding_factor = (1 + embedding_relative_error) ** 2
    return (1 + cross_term_error + summation_error) * embedding_factor


cdef double _compute_cross_term_factor(double embedding_relative_error) noexcept:
    """Return the 2 / r of get_query_error, for the largest r <= 1 that the relative tolerance provides for."""
    return 2 / min(max(embedding_relative_error, 2.0 ** -18), 1.0)


cdef class DenseIndex:
    """An index over dense rows.

    Call `build_partition` for each partition, on any threads, and then `finish_build`. After that it is immutable.
    The build may permute `row_ids`, and copies `source_rows[row_ids[position]]` to `stored_rows[position]`.

    `projected_rows` holds the coordinates of `source_rows` if `space` has a projection, and is `source_rows` otherwise.
    Partition p has the storage positions `partition_offsets[p]:partition_offsets[p + 1]`.
    """

    cdef FilterSpace space
    cdef RowStorage storage
    cdef ErrorModel error_model
    cdef BufferOwner buffers
    cdef object stored_array  # keeps `storage.rows` alive
    cdef list keepalive
    cdef const int64_t[::1] partition_offsets
    cdef double relative_tolerance_factor, cross_term_factor
    cdef bint has_ball_bounds  # the bounding volume of a node or inverted list is a ball, not a box
    cdef bint uses_small_k_refinement
    cdef public bint uses_nearest_row_scan  # set before the first search
    cdef double max_magnitude  # the minimum over the columns
    cdef readonly bint has_invalid_values  # a stored value is NaN, or above `max_magnitude`
    # Only during the build:
    cdef Matrix source_rows
    cdef object source_array  # keeps `source_rows` alive
    cdef object projected_rows
    # Set by subclasses:
    cdef bint has_masked_fallback  # the masked scan of all rows takes the queries that exceed their refinement budget
    cdef float max_residual_norm  # over all rows; 0 without a projection
    cdef double max_row_norm  # at least that of each embedded row; infinite if far queries get no substitute
    cdef bint masks_missing  # `search_group` reads QueryState.valid_mask
    cdef bint consumes_coordinates  # only `consume_coordinates` reads them, so queries share a cache-sized buffer

    def __init__(
        self, *, FilterSpace space not None, source_rows, projected_rows, stored_rows, const int32_t[::1] row_ids,
        partition_offsets, bint has_ball_bounds, bint uses_small_k_refinement,
    ):
        self.space = space
        self.buffers = BufferOwner()
        self.stored_array = stored_rows
        self.keepalive = [row_ids]
        self.partition_offsets = partition_offsets
        self.has_ball_bounds = has_ball_bounds
        self.uses_small_k_refinement = uses_small_k_refinement
        self.has_masked_fallback = is_masked_scan_useful(space)
        self.max_row_norm = INFINITY
        self.source_rows = view_matrix(source_rows)
        self.source_array = source_rows
        self.projected_rows = projected_rows
        self.storage = RowStorage(space.metric, view_matrix(stored_rows), &row_ids[0], NULL)
        self.max_magnitude = min([space.metric.max_magnitude[j] for j in range(space.metric.column_count)])
        self.error_model = _read_error_model(space.embedding_spec)
        cdef double relative_error = space.embedding_spec.embedding_relative_error
        self.relative_tolerance_factor = _compute_relative_tolerance_factor(space.dims, relative_error)
        self.cross_term_factor = _compute_cross_term_factor(relative_error)

    cdef EmbeddedRowReader create_row_reader(self, Scratch scratch) except *:
        return create_embedded_row_reader(self.space, self.projected_rows, scratch, self.space.basis != NULL)

    cdef void store_rows(self, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
        """Copy and validate the rows of `count` storage positions, whose row ids are final."""
        gather_rows(&self.source_rows, self.storage.row_ids + start, count, get_row_pointer(&self.storage.rows, start))
        if not are_rows_within_magnitude(&self.storage.rows, start, count, self.max_magnitude):
            self.has_invalid_values = True

    def build_partition(self, Py_ssize_t partition):
        """Index and store the rows of one partition."""
        raise NotImplementedError

    def finish_build(self, const int32_t[::1] duplicate_offsets):
        """Store the rows that are in no partition, and release the source. RowStorage describes `duplicate_offsets`."""
        cdef Py_ssize_t indexed_count = self.partition_offsets[self.partition_offsets.shape[0] - 1]
        with nogil:
            self.store_rows(indexed_count, self.storage.rows.row_count - indexed_count)
        self.storage.duplicate_offsets = get_optional_pointer(duplicate_offsets)
        self.keepalive.append(duplicate_offsets)
        if self.space.has_projection:
            self.max_row_norm = _bound_unprojected_norms(self.space, self.projected_rows, self.max_residual_norm)
        if not self.supports_substitutes():
            self.max_row_norm = INFINITY
        self.source_array = self.projected_rows = None

    cdef bint supports_substitutes(self) noexcept:
        """Return whether `search_group` may get the substitute of a far query. MINKOWSKI rounds too coarsely."""
        return self.has_masked_fallback and self.space.metric.kind != MINKOWSKI

    cpdef bint prefers_nearest_row_scan(self, KernelRequest request, Py_ssize_t query_count) except -1:
        """Return whether a chunk of `query_count` queries, with no assigned partitions, takes the nearest-row scan."""
        if request.k != 1 or not self.uses_nearest_row_scan or self.space.has_projection:
            return False
        cdef Py_ssize_t indexed_count = self.partition_offsets[self.partition_offsets.shape[0] - 1]
        if not _is_nearest_row_scan_faster(indexed_count, self.space.dims, query_count):
            return False
        if not (is_linear(&self.space.embedding) and self.space.embedding.is_l2 and self.error_model.preserves_order):
            return False
        return not (self.space.metric.has_categorical_or_nan or request.is_self_query or request.is_restricted)

    cdef Py_ssize_t search_nearest_rows(
        self, KernelRequest request, _ChunkArguments chunk, Py_ssize_t start
    ) except -1:
        """Run the nearest-row scan, and return the index of the first query that it leaves to `search_group`."""
        cdef Scratch scratch = Scratch()
        cdef SearchContext context
        self.init_context(&context, request, scratch)
        cdef EmbeddedRowReader reader = create_embedded_row_reader(self.space, self.stored_array, scratch)
        cdef Py_ssize_t indexed_count = self.partition_offsets[self.partition_offsets.shape[0] - 1]
        cdef _NearestRowScan scan = _create_nearest_row_scan(
            &context, request, &reader, indexed_count, &self.error_model, self.max_magnitude, scratch
        )
        with nogil:
            start = _run_nearest_row_scan(scan, request, chunk, start)
        add_search_statistics(request, &context)
        return start

    cdef int init_context(self, SearchContext* context, KernelRequest request, Scratch scratch) except -1:
        return init_search_context(
            context, request, &self.storage, _compute_dense_distances, NULL, self.error_model.transform,
            self.space.embedding.is_l2, self.relative_tolerance_factor, self.cross_term_factor,
            self.get_extra_capacity(request.k), scratch,
        )

    cpdef Py_ssize_t get_group_size(self, Py_ssize_t k):
        """Return the maximum number of queries in one call of `search_group`."""
        return LANES

    cdef void* create_workspace(
        self, QueryState* states, Py_ssize_t group_size, RowStripe stripe, Scratch scratch
    ) except NULL:
        """Allocate the memory that `search_group` needs for one chunk. Every group of the chunk uses `states`."""
        raise NotImplementedError

    cdef void consume_coordinates(
        self, QueryState* states, Py_ssize_t start, Py_ssize_t count, void* workspace
    ) noexcept nogil:
        """If `consumes_coordinates`, read those of up to EMBED_BATCH_SIZE queries before they are overwritten."""

    cdef int search_group(self, QueryState* states, Py_ssize_t count, void* workspace) except -1 nogil:
        """For each query, append every row that could be in its result to its candidates."""
        return 0

    cdef Py_ssize_t get_extra_capacity(self, Py_ssize_t k) noexcept:
        # A full candidate buffer costs k exact distances. For long rows those are expensive, and the bounds are loose.
        cdef const Matrix* rows = &self.storage.rows
        if rows.row_bytes < _LONG_ROW_BYTES:
            return _MIN_EXTRA_CAPACITY
        return _MIN_EXTRA_CAPACITY + min(8 * k, max(rows.row_count - 4 * k, 0))

    cdef int search_abandoned(
        self, MaskedScan* scan, QueryState* states, Py_ssize_t count, RowStripe stripe
    ) except -1 nogil:
        """Run the masked scan for those of `states` that `search_group` abandoned."""
        cdef Py_ssize_t i, partition, start, abandoned_count = 0
        for i in range(count):
            if states[i].collector.is_abandoned:
                # This undoes a substitute and a residual offset, which the masked scan does not need.
                _embed_query(states + i, self.space, &self.error_model, self.masks_missing)
                restart_query(states + i)
                load_masked_query(scan, states + i, scan.queries + i)
                scan.selected_queries[abandoned_count] = scan.queries + i
                abandoned_count += 1
        for partition from stripe.index <= partition < self.partition_offsets.shape[0] - 1 by stripe.count:
            start = self.partition_offsets[partition]
            scan_masked_rows(scan, start, self.partition_offsets[partition + 1] - start, abandoned_count)
        return 0

    def search(
        self, KernelRequest request not None, queries, ResultWriter writer not None, Py_ssize_t start, Py_ssize_t stop,
        const int32_t[::1] query_order=None, const int32_t[::1] assigned_partitions=None, Py_ssize_t row_stripe=0,
        Py_ssize_t stripe_count=1,
    ):
        """Search for the queries `query_order[start:stop]`, or `start:stop`, and write their neighbors to `writer`.

        `assigned_partitions` gives each query's leaf or inverted list, which is searched first. A scan searches only
        every `stripe_count`-th partition, starting from `row_stripe`.
        """
        if start == stop:  # `create_workspace` needs at least one state
            return
        cdef FilterSpace space = self.space
        cdef Scratch scratch = Scratch()
        cdef _ChunkArguments chunk = _ChunkArguments(
            queries=view_matrix(queries),
            query_order=get_optional_pointer(query_order),
            assigned_partitions=get_optional_pointer(assigned_partitions),
            stop=stop,
            results=writer.get_buffer(request, stop - start),
        )
        if assigned_partitions is None and stripe_count == 1 and self.prefers_nearest_row_scan(request, stop - start):
            start = self.search_nearest_rows(request, chunk, start)
            if start == stop:
                return
        cdef Py_ssize_t group_size = _balance_group_size(stop - start, self.get_group_size(request.k))
        cdef Py_ssize_t batch_size = group_size  # the number of queries that are embedded at a time
        if self.consumes_coordinates:
            batch_size = min(group_size, <Py_ssize_t>EMBED_BATCH_SIZE)

        cdef SearchContext context
        self.init_context(&context, request, scratch)
        cdef QueryState* states = create_query_states(&context, request, group_size, scratch)
        cdef Py_ssize_t stride = round_up_to_lanes(space.embedding.dims)
        _allocate_query_vectors(states, group_size, batch_size, stride, self.masks_missing, scratch)
        cdef float* projection_workspace = NULL
        if space.basis != NULL:
            projection_workspace = _allocate_projection_workspace(space, batch_size, scratch)
        cdef RowStripe stripe = RowStripe(row_stripe, stripe_count)
        cdef void* workspace = self.create_workspace(states, group_size, stripe, scratch)
        cdef MaskedScan* masked_scan = NULL
        cdef int64_t budget = UNLIMITED_BUDGET
        cdef Py_ssize_t stripe_row_count = self.storage.rows.row_count // stripe_count
        if self.has_masked_fallback and group_size > _REFINEMENTS_PER_CONVERTED_ROW and context.interior_counts == NULL:
            budget = _get_masked_scan_budget(&context, stripe_row_count, group_size, space.has_projection)
        cdef bint has_abandoned
        cdef double squared_norm, substitute_norm = INFINITY
        if context.interior_counts == NULL:
            substitute_norm = _get_substitute_norm(self.max_row_norm, self.relative_tolerance_factor)

        cdef Py_ssize_t i, query_count, batch_start, batch_count, group_start = start
        with nogil:
            while group_start < stop:
                query_count = min(group_size, stop - group_start)
                for batch_start from 0 <= batch_start < query_count by batch_size:
                    batch_count = min(batch_size, query_count - batch_start)
                    _read_queries(chunk, states + batch_start, group_start + batch_start, batch_count)
                    for i in range(batch_start, batch_start + batch_count):
                        if chunk.query_order == NULL and group_start + batch_size + i < stop:
                            prefetch_row(&chunk.queries, group_start + batch_size + i, MAX_PREFETCH_LINES)
                        squared_norm = _embed_query(states + i, space, &self.error_model, self.masks_missing)
                        if squared_norm > substitute_norm * substitute_norm:
                            _substitute_far_query(states + i, &space.embedding, self.max_row_norm, substitute_norm)
                    if projection_workspace != NULL:
                        _project_queries(
                            states + batch_start, batch_count, space, &self.error_model, projection_workspace
                        )
                        for i in range(batch_start, batch_start + batch_count):
                            _add_residual_offset(states + i, space, self.max_residual_norm)
                    for i in range(batch_start, batch_start + batch_count):
                        start_query(states + i, request, states[i].query_index)
                        states[i].collector.refinement_budget = budget
                    if self.consumes_coordinates:
                        self.consume_coordinates(states, batch_start, batch_count, workspace)
                self.search_group(states, query_count, workspace)
                has_abandoned = False
                for i in range(query_count):
                    states[i].collector.refinement_budget = UNLIMITED_BUDGET
                    has_abandoned |= states[i].collector.is_abandoned
                if has_abandoned:
                    if masked_scan == NULL:
                        masked_scan = create_masked_scan(space, &self.error_model, group_size, scratch)
                    self.search_abandoned(masked_scan, states, query_count, stripe)
                _finalize_and_write_results(chunk.results, states, query_count, self.uses_small_k_refinement)
                group_start += query_count
        add_search_statistics(request, &context)
