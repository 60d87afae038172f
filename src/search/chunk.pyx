# The input and output of a chunk of dense queries: reading them into QueryStates, and writing their results.

class InvalidQueryError(ValueError):
    """A query holds NaN, infinity or a value above `max_magnitude`. The argument is the query's index."""


cdef enum:
    _QUERY_PREFETCH_DISTANCE = 32
    # Queries are finalized in batches, as long as their collectors fit in the cache together.
    _FINALIZE_BATCH_SIZE = 16
    _MAX_BATCHED_K = 64

cdef struct _ChunkArguments:
    # DenseIndex.search describes these.
    Matrix queries
    const int32_t* query_order  # or NULL
    const int32_t* assigned_partitions  # or NULL
    Py_ssize_t stop
    ResultBuffer* results


cdef int _allocate_query_vectors(
    QueryState* states, Py_ssize_t count, Py_ssize_t embedded_count, Py_ssize_t stride, bint masks_missing,
    Scratch scratch,
) except -1:
    """Give each state its own values. State i gets the coordinates and mask of slot i % `embedded_count`."""
    cdef Py_ssize_t temp_count = 2, mask_count = embedded_count if masks_missing else 0
    cdef Py_ssize_t i, vector_count = temp_count + count + embedded_count + mask_count
    cdef double* temp_buffer = <double*>scratch.allocate_zeros(vector_count * stride * sizeof(double))
    cdef double* values = temp_buffer + temp_count * stride
    cdef double* coordinates = values + count * stride
    cdef double* expected_differences = NULL
    if states.context.storage.metric.missing_mean != NULL:
        expected_differences = <double*>scratch.allocate_zeros(count * stride * sizeof(double))
    for i in range(count):
        if expected_differences != NULL:
            states[i].query.expected_differences = expected_differences + i * stride
        states[i].query.temp_buffer = temp_buffer
        states[i].query.values = values + i * stride
        states[i].coordinates = coordinates + (i % embedded_count) * stride
        if masks_missing:
            states[i].valid_mask = <float*>(states[i].coordinates + embedded_count * stride)
    return 0


cdef inline int _read_queries(
    _ChunkArguments chunk, QueryState* states, Py_ssize_t start, Py_ssize_t count
) except -1 nogil:
    """Read `count` queries, from index `start` of the search order."""
    cdef const MetricParams* metric = &states.context.storage.metric
    cdef Py_ssize_t i, query_index, prefetch_index, k = states.collector.k
    for i in range(count):
        query_index = get_selected_index(chunk.query_order, start + i)
        if chunk.query_order != NULL and start + i + _QUERY_PREFETCH_DISTANCE < chunk.stop:
            prefetch_index = chunk.query_order[start + i + _QUERY_PREFETCH_DISTANCE]
            prefetch_row(&chunk.queries, prefetch_index, MAX_PREFETCH_LINES)
            if chunk.assigned_partitions != NULL:
                prefetch(chunk.assigned_partitions + prefetch_index)
        prefetch_result(chunk.results, query_index, k)
        if not read_query(metric, &chunk.queries, query_index, &states[i].query):
            with gil:
                raise InvalidQueryError(query_index)
        states[i].query_index = query_index
        if chunk.assigned_partitions == NULL:
            states[i].assigned_partition = -1
        else:
            states[i].assigned_partition = chunk.assigned_partitions[query_index]
    return 0


cdef inline int _finalize_and_write_results(
    ResultBuffer* results, QueryState* states, Py_ssize_t count, bint uses_small_k_refinement
) except -1 nogil:
    cdef Py_ssize_t i, start, batch_count, batch_size = 1, k = states.collector.k
    cdef bint has_duplicates = states.context.storage.duplicate_offsets != NULL
    cdef bint is_small_k = uses_small_k_refinement and 0 < k <= _MAX_SMALL_K and count > 1 and not has_duplicates
    if is_small_k:
        batch_size = _SMALL_K_BATCH_SIZE
    elif k <= _MAX_BATCHED_K:
        batch_size = _FINALIZE_BATCH_SIZE
    for start from 0 <= start < count by batch_size:
        batch_count = min(batch_size, count - start)
        if is_small_k:
            _finalize_queries_small_k(states + start, batch_count)
        else:
            finalize_queries(states + start, batch_count)
        for i in range(start, start + batch_count):
            write_result(results, states[i].query_index, &states[i].collector)
    return 0
