# The pairs (i, j) with i < j of a radius self-query, in sorted order: a counting sort by i, then a sort of each i's
# partners j. Arrays with offsets are CSR-style, and no index is bounds-checked.

cdef enum:
    _PARTNER_PREFETCH_DISTANCE = 8  # queries


def select_partners(
    const int64_t[::1] query_ids, const int64_t[::1] query_offsets, const int64_t[::1] row_ids,
    int32_t[::1] partner_counts,
):
    """Return the row ids that exceed the id of their query, and their range among all partners of each query.

    `partner_counts` has the number of partners so far for each query id, and is updated.
    """
    partner_array = np.empty(row_ids.shape[0], np.int32)
    range_array = np.empty((query_ids.shape[0], 2), np.int32)
    cdef int32_t[::1] partners = partner_array
    cdef int32_t[:, ::1] ranges = range_array
    cdef Py_ssize_t i, entry, start, stop = 0
    cdef int64_t query_id
    with nogil:
        for i in range(query_ids.shape[0]):  # a separate loop, so that its cache misses overlap
            ranges[i, 0] = partner_counts[query_ids[i]]
        for i in range(query_ids.shape[0]):
            start = stop
            query_id = query_ids[i]
            for entry in range(query_offsets[i], query_offsets[i + 1]):
                partners[stop] = row_ids[entry]
                stop += row_ids[entry] > query_id
            ranges[i, 1] = partner_counts[query_id] = ranges[i, 0] + stop - start
    return partner_array[:stop].copy(), range_array


def scatter_partners(
    const int64_t[::1] query_ids, const int32_t[::1] partners, const int32_t[:, ::1] ranges, const int64_t[::1] offsets,
    int32_t[::1] target,
):
    """Copy the result of `select_partners` to `target`, where the partners of query id q start at `offsets[q]`."""
    cdef Py_ssize_t i, count, start = 0, query_count = query_ids.shape[0]
    with nogil:
        for i in range(query_count):
            if i + 2 * _PARTNER_PREFETCH_DISTANCE < query_count:
                prefetch(&offsets[query_ids[i + 2 * _PARTNER_PREFETCH_DISTANCE]])
                prefetch(&target[0] + offsets[query_ids[i + _PARTNER_PREFETCH_DISTANCE]])
            count = ranges[i, 1] - ranges[i, 0]
            if count:
                memcpy(&target[offsets[query_ids[i]] + ranges[i, 0]], &partners[start], count * sizeof(int32_t))
            start += count


def write_sorted_pairs(
    const int32_t[::1] partners, const int64_t[::1] offsets, Py_ssize_t start, Py_ssize_t stop, int64_t[:, ::1] pairs
):
    """Sort the distinct partners of each row id in `start:stop`, and write the pairs at the same offsets of `pairs`."""
    cdef Py_ssize_t row_id, i, offset, count, stride = 0
    for row_id in range(start, stop):
        stride = max(stride, offsets[row_id + 1] - offsets[row_id])
    stride += 4 * MAX_LANES
    cdef Scratch scratch = Scratch()
    cdef uint32_t* keys = <uint32_t*>scratch.allocate_zeros(3 * stride * sizeof(uint32_t))
    cdef uint32_t* sorted_keys = keys + 2 * stride
    with nogil:
        for row_id in range(start, stop):
            offset = offsets[row_id]
            count = offsets[row_id + 1] - offset
            for i in range(count):
                keys[i] = SORT_KEY_BIAS + partners[offset + i]  # a finite float32 for any row id below MAX_ROWS
            sort_keys(keys, count, keys + stride, sorted_keys)
            for i in range(count):
                pairs[offset + i, 0] = row_id
                pairs[offset + i, 1] = sorted_keys[i] - SORT_KEY_BIAS
