# The parameters of a search as the kernels read them, with its cancellation flag and its statistics.

@cython.final
cdef class KernelRequest:
    """One search, shared by the threads that process its chunks.

    It asks for the `k` nearest rows, for all rows within `radius`, or for the `k` nearest within `radius`. None means
    no limit. `radius` is a float, or an array with one value for each query. `query_row_ids` makes it a self-query:
    query i is the training row `query_row_ids[i]`, which is excluded from its own neighbors.

    With `include_ties`, rows at the distance of the k-th are returned too, up to `max_count` rows in all.
    """

    cdef readonly Py_ssize_t k  # 0 if only the radius limits the result
    cdef Py_ssize_t max_count  # equal to k unless ties are included
    cdef Py_ssize_t large_group_size
    cdef object flush_callback
    cdef double radius
    cdef const double[::1] radii  # replaces `radius` if `has_radii`
    cdef bint has_radii
    cdef readonly bint is_self_query
    cdef const int32_t* query_row_ids  # NULL unless `is_self_query`
    cdef bint has_conditions
    cdef RowConditions conditions
    cdef const int32_t* query_keys  # NULL if each query has the keys of its own row
    cdef bint skips_sort
    cdef int64_t* interior_counts  # one for each query, or NULL
    cdef object keepalive
    cdef readonly bint is_cancelled
    cdef readonly int64_t scanned_count, refined_count, node_bound_count

    def __cinit__(self, k, radius=None, bint include_ties=False, query_row_ids=None, max_count=None):
        if k is not None:
            self.k = k
            if self.k < 1:
                raise ValueError(f"k must be None or at least 1; got k={k}")
        self.max_count = self.k
        if include_ties and self.k:
            self.max_count = INT64_MAX if max_count is None else max_count
            if self.max_count < self.k:
                raise ValueError(f"max_count must be None or at least k={k}; got max_count={max_count}")
        if radius is None:
            self.radius = INFINITY
        elif isinstance(radius, float):
            self.radius = radius
        else:
            self.radii = radius
            self.has_radii = True
        if query_row_ids is not None:
            self.is_self_query = True
            self.query_row_ids = get_optional_pointer(query_row_ids)
            self.keepalive = query_row_ids

    def set_conditions(self, mask, relations, row_keys, query_keys):
        """Restrict the neighbors to the rows in `mask` whose keys are in `relations` to those of the query.

        Each array is C-contiguous or None, and the caller has checked its shape. `mask` is boolean. The keys are int32,
        with one column for each relation. A self-query needs no `query_keys`.
        """
        relation_codes = np.array([KEY_RELATIONS[relation] for relation in relations], np.int32)
        self.keepalive = self.keepalive, mask, relation_codes, row_keys, query_keys
        self.has_conditions = True
        if mask is not None:
            self.conditions.mask = <const uint8_t*>get_readonly_pointer(mask)
        if relations:
            self.conditions.key_count = len(relations)
            self.conditions.relations = <const int32_t*>get_readonly_pointer(relation_codes)
            self.conditions.row_keys = <const int32_t*>get_readonly_pointer(row_keys)
            if not self.is_self_query:
                self.query_keys = <const int32_t*>get_readonly_pointer(query_keys)

    def truncate_large_groups(self, Py_ssize_t large_group_size):
        """Let the result omit rows of a group of duplicates in which at least `large_group_size` rows qualify.

        It keeps the group's first k rows, and at least one.
        """
        self.large_group_size = large_group_size

    def set_flush_callback(self, flush_callback):
        """Let a radius search pass blocks of neighbors to `flush_callback(distances, row_ids)`, to bound its memory.

        The result has only the remaining neighbors. A block is unsorted, and does not identify its query.
        """
        if self.k:
            raise ValueError(f"set_flush_callback needs k=None; got k={self.k}")
        self.flush_callback = flush_callback

    def skip_sort(self, interior_counts=None):
        """Let a radius search return each query's neighbors in any order.

        `interior_counts` is a C-contiguous int64 array with an entry for each query. An index may then omit rows that
        are provably within the radius, and add their number to that entry.
        """
        if self.k:
            raise ValueError(f"skip_sort needs k=None; got k={self.k}")
        self.skips_sort = True
        if interior_counts is not None:
            self.keepalive = self.keepalive, interior_counts
            self.interior_counts = <int64_t*>get_writable_pointer(interior_counts)

    @property
    def is_restricted(self):
        """Whether a radius or conditions can leave a query with fewer than k neighbors."""
        return self.has_conditions or self.has_radii or self.radius < INFINITY

    def cancel(self):
        """Make every search of this request raise InterruptedError at its next interrupt check."""
        self.is_cancelled = True

    cdef int init_collector(self, Collector* collector, Scratch scratch) except -1:
        collector.k = self.k
        collector.max_count = self.max_count
        collector.large_group_size = self.large_group_size
        collector.flush_callback = NULL if self.flush_callback is None else <void*>self.flush_callback
        collector.skips_sort = self.skips_sort
        collector.scratch = <void*>scratch
        collector.count = 0
        return resize_collector(collector, 3 * self.k // 2 + 32)

    cdef inline void start_collector(self, Collector* collector, Py_ssize_t query_index) noexcept nogil:
        """Empty the collector, and give it the radius and the row filter of a query."""
        cdef double radius = self.radii[query_index] if self.has_radii else self.radius
        cdef RowFilter row_filter = RowFilter(self.query_row_ids[query_index] if self.is_self_query else -1, NULL, NULL)
        cdef Py_ssize_t key_count = self.conditions.key_count
        if self.has_conditions:
            row_filter.conditions = &self.conditions
            if self.query_keys != NULL:
                row_filter.query_keys = self.query_keys + query_index * key_count
            elif key_count:
                row_filter.query_keys = self.conditions.row_keys + row_filter.excluded_row_id * key_count
        reset_collector(collector, radius, row_filter)
