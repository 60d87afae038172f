# The reduction of the local outlier factor. knn_fast/_model/outlier_factor.py defines its terms.

def compute_mean_reachability(distances, row_ids, k_distances, densities=None):
    """Return each query's mean reachability distance. With `densities`, multiply it by the neighbors' mean density.

    The search result is rectangular. A query with a neighbor at infinite distance gets infinity.
    """
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, None)
    output = _np_empty(view.query_count)
    cdef double* means = <double*> view.acquire_data(output, sizeof(double))
    cdef const double* k_distance_data = <const double*> view.acquire_data(k_distances, sizeof(double))
    cdef const double* density_data = <const double*> view.acquire_data(densities, sizeof(double))
    cdef Py_ssize_t query_index, i
    cdef _NeighborRange neighbors
    cdef double total
    with nogil:
        for query_index in range(view.query_count):
            neighbors = view.get_range(query_index)
            if neighbors.count < neighbors.padded_count:
                means[query_index] = INFINITY
                continue
            total = 0
            for i in range(neighbors.count):
                total += max(neighbors.distances[i], k_distance_data[neighbors.row_ids[i]])
            means[query_index] = total / neighbors.count
            if density_data != NULL:
                total = 0
                for i in range(neighbors.count):
                    total += density_data[neighbors.row_ids[i]]
                means[query_index] *= total / neighbors.count
    return output
