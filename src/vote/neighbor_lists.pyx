# Pointer access to rectangular and ragged search results, through the buffer protocol. Typed memoryviews measured
# slower: each takes 0.2 µs to create, which is significant in a vote on one query.

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AsString
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

cdef enum:
    _MAX_BUFFERS = 20  # `sum_last_ties` acquires the most
    _PACKED_HEADER_ITEMS = 2


cdef struct _NeighborRange:
    Py_ssize_t count  # of the neighbors at a finite distance, which come first
    Py_ssize_t padded_count  # of all neighbors
    const double* distances
    const int64_t* row_ids
    Py_ssize_t contiguous_start  # index of the query's first neighbor in a C-contiguous array of the result's shape


@cython.final
@cython.internal
cdef class _NeighborListView:
    """The distances and row ids of each query's neighbors. Also holds the buffers of a call's other arrays.

    A rectangular result has one array row per query, and may be a column slice of a wider array. A ragged result is
    1-D, and is delimited by `query_offsets`.
    """

    cdef Py_buffer buffers[_MAX_BUFFERS]
    cdef int buffer_count
    cdef const double* distances
    cdef const int64_t* row_ids
    cdef const int64_t* query_offsets  # NULL if the result is rectangular
    cdef Py_ssize_t query_count
    cdef Py_ssize_t max_neighbor_count  # length of the last axis, so no query has more neighbors
    cdef Py_ssize_t distance_stride, row_id_stride  # in items; rectangular results only

    def __dealloc__(self):
        for i in range(self.buffer_count):
            PyBuffer_Release(&self.buffers[i])

    cdef Py_buffer* acquire_buffer(self, array, Py_ssize_t itemsize, int flags) except NULL:
        """Return the buffer of `array`. It is released when this object is deallocated."""
        cdef Py_buffer* buffer = &self.buffers[self.buffer_count]
        PyObject_GetBuffer(array, buffer, flags)
        self.buffer_count += 1
        if buffer.itemsize != itemsize:
            raise TypeError(f"array must have itemsize={itemsize}; got dtype={array.dtype}")
        return buffer

    cdef void* acquire_data(self, array, Py_ssize_t itemsize) except? NULL:
        """Return the data pointer of a C-contiguous `array`, or NULL if `array` is None."""
        if array is None:
            return NULL
        return self.acquire_buffer(array, itemsize, PyBUF_C_CONTIGUOUS).buf

    cdef Py_buffer* acquire_neighbor_buffer(self, array, int ndim) except NULL:
        """Return the buffer of the distances or the row ids, with a contiguous last axis."""
        cdef Py_buffer* buffer = self.acquire_buffer(array, sizeof(double), PyBUF_STRIDES)
        if buffer.ndim != ndim:
            raise ValueError(f"row_ids and distances must be 2-D, or 1-D with query_offsets; got ndim={buffer.ndim}")
        if buffer.strides[ndim - 1] != sizeof(double):
            return self.acquire_buffer(_np_ascontiguousarray(array), sizeof(double), PyBUF_STRIDES)
        return buffer

    cdef int read_packed_result(self, data) except -1:
        """Point into the `data` of a PackedWriter (results/result_buffer.pyx), which the caller keeps alive."""
        cdef const int64_t* header = <const int64_t*> PyByteArray_AsString(data)
        cdef Py_ssize_t capacity = header[1]
        self.query_count = header[0]
        self.query_offsets = header + _PACKED_HEADER_ITEMS
        self.distances = <const double*> (self.query_offsets + self.query_count + 1)
        self.row_ids = <const int64_t*> (self.distances + capacity)
        self.max_neighbor_count = self.query_offsets[self.query_count]
        return 0

    cdef inline _NeighborRange get_range(self, Py_ssize_t query_index) noexcept nogil:
        cdef _NeighborRange neighbors
        if self.query_offsets == NULL:
            neighbors.padded_count = self.max_neighbor_count
            neighbors.contiguous_start = query_index * self.max_neighbor_count
            neighbors.distances = self.distances + query_index * self.distance_stride
            neighbors.row_ids = self.row_ids + query_index * self.row_id_stride
        else:
            neighbors.contiguous_start = self.query_offsets[query_index]
            neighbors.padded_count = self.query_offsets[query_index + 1] - neighbors.contiguous_start
            neighbors.distances = self.distances + neighbors.contiguous_start
            neighbors.row_ids = self.row_ids + neighbors.contiguous_start
        neighbors.count = neighbors.padded_count
        while neighbors.count and not neighbors.distances[neighbors.count - 1] < INFINITY:
            neighbors.count -= 1
        return neighbors


cdef _NeighborListView _create_neighbor_list_view(distances, row_ids, query_offsets):
    """Wrap a search result. `query_offsets` is None if it is rectangular, and `row_ids` is None if they are unused.

    `distances` may instead be the bytearray of a packed result, which holds all three.
    """
    cdef _NeighborListView view = _NeighborListView.__new__(_NeighborListView)
    if type(distances) is bytearray:
        view.read_packed_result(distances)
        return view
    cdef int ndim = 2 if query_offsets is None else 1
    cdef Py_buffer* buffer = view.acquire_neighbor_buffer(distances, ndim)
    view.distances = <const double*> buffer.buf
    view.distance_stride = buffer.strides[0] // <Py_ssize_t> sizeof(double)
    view.max_neighbor_count = buffer.shape[ndim - 1]
    if query_offsets is None:
        view.query_count = buffer.shape[0]
    else:
        view.query_count = len(query_offsets) - 1
        view.query_offsets = <const int64_t*> view.acquire_data(query_offsets, sizeof(int64_t))
    if row_ids is not None:
        buffer = view.acquire_neighbor_buffer(row_ids, ndim)
    view.row_ids = <const int64_t*> buffer.buf
    view.row_id_stride = buffer.strides[0] // <Py_ssize_t> sizeof(int64_t)
    return view


def get_max_neighbor_count(query_offsets):
    """Return the largest neighbor count of any query of a ragged result. NumPy takes ten times as long for a few."""
    cdef _NeighborListView view = _NeighborListView.__new__(_NeighborListView)
    cdef const int64_t* offsets = <const int64_t*> view.acquire_data(query_offsets, sizeof(int64_t))
    cdef int64_t max_count = 0
    cdef Py_ssize_t i
    for i in range(len(query_offsets) - 1):
        max_count = max(max_count, offsets[i + 1] - offsets[i])
    return max_count
