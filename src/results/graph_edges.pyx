# Building a neighbor graph from edges that arrive in any order, and that each count for both of their ends.

cdef inline void _insert_neighbor(NeighborArrays neighbors, Py_ssize_t k, Neighbor neighbor) noexcept nogil:
    """Insert `neighbor` into `k` sorted ones and drop the last, unless it would be the last itself."""
    cdef Py_ssize_t i = k - 1
    if not is_ordered_before(neighbor, get_neighbor(neighbors, i)):
        return
    while i > 0 and is_ordered_before(neighbor, get_neighbor(neighbors, i - 1)):
        set_neighbor(neighbors, i, get_neighbor(neighbors, i - 1))
        i -= 1
    set_neighbor(neighbors, i, neighbor)


def insert_graph_edges(
    double[:, ::1] graph_distances, int64_t[:, ::1] graph_row_ids, const int64_t[::1] query_row_ids,
    const double[::1] distances, const int64_t[::1] row_ids, const int64_t[::1] query_offsets,
    const double[::1] reverse_radii,
):
    """Insert the ragged result of the rows `query_row_ids` into their sorted rows of the graph.

    Each query is also inserted into the row of a neighbor, if their distance is within that row's `reverse_radii`.
    """
    cdef NeighborArrays graph = NeighborArrays(&graph_distances[0, 0], &graph_row_ids[0, 0])
    cdef Py_ssize_t i, edge, k = graph_distances.shape[1]
    cdef int64_t query_row_id, row_id
    with nogil:
        for i in range(query_row_ids.shape[0]):
            query_row_id = query_row_ids[i]
            for edge in range(query_offsets[i], query_offsets[i + 1]):
                row_id = row_ids[edge]
                _insert_neighbor(slice_neighbors(graph, query_row_id * k), k, Neighbor(distances[edge], row_id))
                if distances[edge] <= reverse_radii[row_id]:
                    _insert_neighbor(slice_neighbors(graph, row_id * k), k, Neighbor(distances[edge], query_row_id))
