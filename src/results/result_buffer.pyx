# Where the neighbors of a chunk are written: (query_count, k) arrays, or growing arrays with CSR-style offsets.

from cpython.bytearray cimport PyByteArray_AsString, PyByteArray_FromStringAndSize

cdef enum:
    _MISSING_ROW_ID = -1  # with an infinite distance, pads a rectangular result that has fewer than k neighbors
    _MAX_PREFETCH_NEIGHBORS = 32
    _PACKED_HEADER_ITEMS = 2

# A module attribute lookup would be significant in a search for one query.
cdef object _np_empty = np.empty
cdef object _INT64_DTYPE = np.dtype(np.int64)
cdef object _DISTANCE_DTYPE = np.dtype(np.float64)

cdef struct ResultBuffer:
    NeighborArrays neighbors
    Py_ssize_t written_count  # of queries
    # Rectangular results:
    bint is_indexed_by_query
    const int32_t* query_row_ids  # of the request
    # Ragged results:
    int64_t* query_offsets  # NULL if rectangular
    Py_ssize_t capacity  # of `neighbors`
    void* writer  # the _GrowingWriter that owns this buffer


cdef class ResultWriter:
    """The destination of one or more consecutive search calls on one thread."""

    cdef ResultBuffer buffer

    cdef ResultBuffer* get_buffer(self, KernelRequest request, Py_ssize_t query_count) except NULL:
        """Return the buffer, ready for the next `query_count` results of `request`."""
        raise NotImplementedError


@cython.final
cdef class RectangularWriter(ResultWriter):
    """Writes k neighbors for each query to the caller's C-contiguous float64 and int64 arrays.

    Array rows are filled in search order. With `is_indexed_by_query`, a query's array row is its index instead, or its
    row id in a self-query.
    """

    cdef object distances, row_ids

    def __cinit__(self, distances, row_ids, bint is_indexed_by_query=False):
        self.distances = distances
        self.row_ids = row_ids
        self.buffer.neighbors.distances = <double*>get_writable_pointer(distances)
        self.buffer.neighbors.row_ids = <int64_t*>get_writable_pointer(row_ids)
        self.buffer.is_indexed_by_query = is_indexed_by_query

    cdef ResultBuffer* get_buffer(self, KernelRequest request, Py_ssize_t query_count) except NULL:
        cdef bint include_ties = request.max_count > request.k
        if not request.k or include_ties:
            raise ValueError(
                f"RectangularWriter needs k >= 1 and no ties; got k={request.k}, include_ties={include_ties}"
            )
        self.buffer.query_row_ids = request.query_row_ids
        return &self.buffer


cdef class _GrowingWriter(ResultWriter):
    """Appends any number of neighbors for each of `query_count` queries, in search order."""

    cdef Py_ssize_t query_count

    def __cinit__(self, Py_ssize_t query_count):
        self.query_count = query_count
        self.buffer.writer = <void*>self

    cdef ResultBuffer* get_buffer(self, KernelRequest request, Py_ssize_t query_count) except NULL:
        cdef Py_ssize_t total_count = self.buffer.written_count + query_count
        if total_count > self.query_count:
            raise ValueError(f"{type(self).__name__} has query_count={self.query_count}; got {total_count} queries")
        if self.buffer.neighbors.distances == NULL:  # k neighbors for each query, and a margin for ties
            self.resize(request.k * (self.query_count + self.query_count // 4))
        return &self.buffer

    cdef int resize(self, Py_ssize_t capacity) except -1:
        """Move the written neighbors to new storage for `capacity` neighbors."""
        raise NotImplementedError

    cdef Py_ssize_t get_neighbor_count(self) except -1:
        """Return the total over all queries, every one of which must have been written."""
        if self.buffer.written_count != self.query_count:
            raise ValueError(f"Only {self.buffer.written_count} of query_count={self.query_count} were written")
        if self.buffer.neighbors.distances == NULL:
            self.resize(0)
        return self.buffer.query_offsets[self.query_count]


@cython.final
cdef class RaggedWriter(_GrowingWriter):
    """Writes a ragged result to NumPy arrays."""

    cdef object distances, row_ids, query_offsets

    def __cinit__(self, Py_ssize_t query_count):
        self.query_offsets = _np_empty(query_count + 1, _INT64_DTYPE)
        self.buffer.query_offsets = <int64_t*>get_writable_pointer(self.query_offsets)
        self.buffer.query_offsets[0] = 0

    cdef int resize(self, Py_ssize_t capacity) except -1:
        distances = _np_empty(capacity)
        row_ids = _np_empty(capacity, _INT64_DTYPE)
        cdef NeighborArrays neighbors = NeighborArrays(
            <double*>get_writable_pointer(distances), <int64_t*>get_writable_pointer(row_ids)
        )
        _copy_neighbors(neighbors, self.buffer.neighbors, self.buffer.query_offsets[self.buffer.written_count])
        self.distances = distances
        self.row_ids = row_ids
        self.buffer.neighbors = neighbors
        self.buffer.capacity = capacity
        return 0

    def get_arrays(self):
        """Return the distances, row ids and query offsets, without a copy. Every query must have been written."""
        cdef Py_ssize_t count = self.get_neighbor_count()
        if count == self.buffer.capacity:
            return self.distances, self.row_ids, self.query_offsets
        return self.distances[:count], self.row_ids[:count], self.query_offsets


@cython.final
@cython.no_gc
cdef class PackedWriter(_GrowingWriter):
    """Writes a ragged result to one bytearray. For a few queries, three NumPy arrays cost as much as the search.

    `data` has 8-byte items: query_count, capacity, the query offsets, `capacity` distances and `capacity` row ids.
    vote/neighbor_lists.pyx reads this layout.
    """

    cdef readonly object data

    cdef int resize(self, Py_ssize_t capacity) except -1:
        cdef Py_ssize_t offset_count = self.query_count + 1, written_count = self.buffer.written_count
        cdef Py_ssize_t item_count = _PACKED_HEADER_ITEMS + offset_count + 2 * capacity
        data = PyByteArray_FromStringAndSize(NULL, item_count * sizeof(int64_t))
        cdef int64_t* header = <int64_t*>PyByteArray_AsString(data)
        cdef int64_t* query_offsets = header + _PACKED_HEADER_ITEMS
        cdef NeighborArrays neighbors = NeighborArrays(
            <double*>(query_offsets + offset_count), query_offsets + offset_count + capacity
        )
        header[0] = self.query_count
        header[1] = capacity
        query_offsets[0] = 0
        if self.data is not None:  # `write_result` may have set the end of the query that it is writing
            memcpy(query_offsets, self.buffer.query_offsets, offset_count * sizeof(int64_t))
            _copy_neighbors(neighbors, self.buffer.neighbors, query_offsets[written_count])
        self.data = data
        self.buffer.query_offsets = query_offsets
        self.buffer.neighbors = neighbors
        self.buffer.capacity = capacity
        return 0

    @property
    def max_neighbor_count(self):
        """The largest neighbor count of any written query."""
        cdef int64_t max_count = 0
        cdef Py_ssize_t i
        for i in range(self.buffer.written_count):
            max_count = max(max_count, self.buffer.query_offsets[i + 1] - self.buffer.query_offsets[i])
        return max_count

    def get_arrays(self):
        """Return copies of the distances, row ids and query offsets. Every query must have been written."""
        cdef Py_ssize_t count = self.get_neighbor_count()
        return (
            _copy_to_array(self.buffer.neighbors.distances, count, _DISTANCE_DTYPE),
            _copy_to_array(self.buffer.neighbors.row_ids, count, _INT64_DTYPE),
            _copy_to_array(self.buffer.query_offsets, self.query_count + 1, _INT64_DTYPE),
        )


cdef _copy_to_array(const void* items, Py_ssize_t count, dtype):
    """`dtype` has 8-byte items."""
    array = _np_empty(count, dtype)
    memcpy(get_writable_pointer(array), items, count * sizeof(int64_t))
    return array


cdef int _grow_ragged_buffer(ResultBuffer* results, Py_ssize_t min_capacity) except -1 with gil:
    """Allocate for the remaining queries at the mean neighbor count so far, so that the GIL is seldom needed."""
    cdef _GrowingWriter writer = <_GrowingWriter>results.writer
    cdef Py_ssize_t expected_count = min_capacity // (results.written_count + 1) * writer.query_count
    return writer.resize(min_capacity + min(max(expected_count, min_capacity // 2), 8 * min_capacity))


cdef void _pad_neighbors(NeighborArrays neighbors, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(start, stop):
        set_neighbor(neighbors, i, Neighbor(INFINITY, _MISSING_ROW_ID))


cdef inline void prefetch_result(const ResultBuffer* results, Py_ssize_t query_index, Py_ssize_t k) noexcept nogil:
    """Prefetch a query's array row, unless the rows are written sequentially."""
    cdef Py_ssize_t start
    if results.is_indexed_by_query:
        start = get_selected_index(results.query_row_ids, query_index) * k
        _prefetch_neighbors(slice_neighbors(results.neighbors, start), min(k, <Py_ssize_t>_MAX_PREFETCH_NEIGHBORS))


cdef inline int write_result(ResultBuffer* results, Py_ssize_t query_index, const Collector* collector) except -1 nogil:
    """Write the neighbors of the next query from its sorted collector."""
    cdef Py_ssize_t start, array_row = results.written_count, count = collector.count
    if results.query_offsets != NULL:
        start = results.query_offsets[array_row]
        results.query_offsets[array_row + 1] = start + count
        if start + count > results.capacity:
            _grow_ragged_buffer(results, start + count)
    else:
        if results.is_indexed_by_query:
            array_row = get_selected_index(results.query_row_ids, query_index)
        start = array_row * collector.k
        if count < collector.k:
            _pad_neighbors(results.neighbors, start + count, start + collector.k)
    _copy_neighbors(slice_neighbors(results.neighbors, start), collector.neighbors, count)
    results.written_count += 1
    return 0


def scatter_ragged(
    const double[::1] distances, const int64_t[::1] row_ids, const int64_t[::1] query_offsets,
    const int64_t[::1] target_offsets, double[::1] target_distances, int64_t[::1] target_row_ids,
):
    """Copy the neighbors of each query i to the target arrays, starting at `target_offsets[i]`."""
    cdef Py_ssize_t i, start, count
    with nogil:
        for i in range(target_offsets.shape[0]):
            start = query_offsets[i]
            count = query_offsets[i + 1] - start
            if count:
                memcpy(&target_distances[target_offsets[i]], &distances[start], count * sizeof(double))
                memcpy(&target_row_ids[target_offsets[i]], &row_ids[start], count * sizeof(int64_t))
