# Top-k selection among distances that are already known: precomputed, from a callable, or from several shards.

def select_neighbors(
    KernelRequest request not None, const double[::1] distances, const int64_t[::1] row_ids,
    const int64_t[::1] query_offsets, ResultWriter writer not None, Py_ssize_t first_query_index=0,
):
    """Write the neighbors of each query, and return the smallest neighbor count of any query.

    The candidates of query `first_query_index + i` are `query_offsets[i]:query_offsets[i + 1]`. If `row_ids` is
    shorter than `distances`, it holds the row ids of one query's candidates, and all queries share it.
    """
    cdef Py_ssize_t i, candidate, row_id_offset, query_count = query_offsets.shape[0] - 1
    cdef Py_ssize_t min_neighbor_count = distances.shape[0]
    cdef bint has_shared_row_ids = row_ids.shape[0] < distances.shape[0]
    cdef Scratch scratch = Scratch()
    cdef ResultBuffer* results = writer.get_buffer(request, query_count)
    cdef Collector collector
    request.init_collector(&collector, scratch)
    with nogil:
        for i in range(query_count):
            request.start_collector(&collector, first_query_index + i)
            row_id_offset = query_offsets[i] if has_shared_row_ids else 0
            for candidate in range(query_offsets[i], query_offsets[i + 1]):
                if distances[candidate] <= collector.worst_neighbor.distance:
                    add_neighbor(&collector, distances[candidate], row_ids[candidate - row_id_offset])
            sort_and_truncate(&collector)
            write_result(results, first_query_index + i, &collector)
            min_neighbor_count = min(min_neighbor_count, collector.count)
    return min_neighbor_count
