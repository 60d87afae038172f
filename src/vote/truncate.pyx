# The result of a search with ties for a smaller k, from that for a larger k.

from libc.stdint cimport int64_t
from libc.string cimport memcpy


cdef inline Py_ssize_t _count_with_ties(_NeighborRange neighbors, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t count = min(k, neighbors.count)
    while count < neighbors.count and neighbors.distances[count] == neighbors.distances[k - 1]:
        count += 1
    return count


def truncate_neighbors(distances, row_ids, query_offsets, Py_ssize_t k):
    """Return the three arrays of a ragged result with each query's `k` >= 1 nearest neighbors and their ties."""
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, query_offsets)
    new_offsets = _np_zeros(view.query_count + 1, _np_int64)
    cdef int64_t* offset_data = <int64_t*> view.acquire_data(new_offsets, sizeof(int64_t))
    cdef Py_ssize_t i, count
    with nogil:
        for i in range(view.query_count):
            offset_data[i + 1] = offset_data[i] + _count_with_ties(view.get_range(i), k)

    new_distances = _np_empty(offset_data[view.query_count])
    new_row_ids = _np_empty(offset_data[view.query_count], _np_int64)
    cdef double* distance_data = <double*> view.acquire_data(new_distances, sizeof(double))
    cdef int64_t* row_id_data = <int64_t*> view.acquire_data(new_row_ids, sizeof(int64_t))
    cdef _NeighborRange neighbors
    with nogil:
        for i in range(view.query_count):
            neighbors = view.get_range(i)
            count = offset_data[i + 1] - offset_data[i]
            memcpy(distance_data + offset_data[i], neighbors.distances, count * sizeof(double))
            memcpy(row_id_data + offset_data[i], neighbors.row_ids, count * sizeof(int64_t))
    return new_distances, new_row_ids, new_offsets
