# The origin of a partition's local frame: a winsorized mean of a sample of its rows.
# Any origin gives correct bounds. A central one keeps the float32 offsets small, and so the bounds tight.

cdef enum:
    MEDIAN_SAMPLE_SIZE = 5
    _WINSORIZING_FACTOR = 4  # rows are pulled in to this multiple of the median distance from the median


cdef double* allocate_center_workspace(Py_ssize_t dims, Scratch scratch) except NULL:
    return <double*>scratch.allocate((MEDIAN_SAMPLE_SIZE + 1) * round_up_to_lanes(dims) * sizeof(double))


cdef inline int32_t sample_row_id(
    const int32_t* row_ids, Py_ssize_t count, Py_ssize_t stratum, Py_ssize_t stratum_count
) noexcept nogil:
    """Return a row of one of `stratum_count` equal ranges. Its offset is pseudo-random, as rows may be periodic."""
    cdef Py_ssize_t jitter = ((mix_hash64(stratum + stratum_count) >> 32) * count) >> 32  # in [0, count)
    return row_ids[(stratum * count + jitter) // stratum_count]


cdef inline f64v _compute_median_of_five(const double* values, Py_ssize_t stride) noexcept nogil:
    cdef f64v a = d_load(values), b = d_load(values + stride), c = d_load(values + 2 * stride)
    cdef f64v d = d_load(values + 3 * stride), e = d_load(values + 4 * stride)
    a, b = d_max(d_min(a, b), d_min(c, d)), d_min(d_max(a, b), d_max(c, d))  # the middle two of the first four
    return d_max(d_min(a, b), d_min(d_max(a, b), e))


cdef void estimate_robust_center(
    EmbeddedRowReader* reader, const int32_t* row_ids, Py_ssize_t count, Py_ssize_t sample_size, Py_ssize_t dims,
    double* workspace, double* center,
) noexcept nogil:
    """Write the mean of `sample_size` rows, after pulling in those far from the coordinate-wise median of five."""
    cdef Py_ssize_t i, j, row_id, prefetch_row_id, stride = round_up_to_lanes(dims)
    cdef double* median = workspace + MEDIAN_SAMPLE_SIZE * stride
    cdef double squared_distances[MEDIAN_SAMPLE_SIZE * D_LANES]
    cdef const double* coordinates
    cdef f64v offset
    cdef double squared_distance, weight
    for i in range(MEDIAN_SAMPLE_SIZE):
        row_id = sample_row_id(row_ids, count, i, MEDIAN_SAMPLE_SIZE)
        memcpy(workspace + i * stride, read_embedded_row(reader, row_id, row_id), stride * sizeof(double))
    for j from 0 <= j < stride by D_LANES:
        d_store(median + j, _compute_median_of_five(workspace + j, stride))
    for i in range(MEDIAN_SAMPLE_SIZE):
        squared_distance = compute_ordered_sum(SQUARED_DIFF, workspace + i * stride, median, NULL, dims)
        d_store(squared_distances + i * D_LANES, d_broadcast(squared_distance))
    squared_distance = d_first_lane(_compute_median_of_five(squared_distances, D_LANES))
    cdef double max_squared_distance = _WINSORIZING_FACTOR * _WINSORIZING_FACTOR * squared_distance + 1e-300  # never 0

    memcpy(center, median, stride * sizeof(double))
    for i in range(sample_size):
        row_id = sample_row_id(row_ids, count, i, sample_size)
        prefetch_row_id = sample_row_id(row_ids, count, min(i + 2, sample_size - 1), sample_size)
        coordinates = read_embedded_row(reader, row_id, prefetch_row_id)
        squared_distance = compute_ordered_sum(SQUARED_DIFF, coordinates, median, NULL, dims)
        weight = sqrt(max_squared_distance / max(squared_distance, max_squared_distance)) / sample_size
        for j from 0 <= j < dims by D_LANES:
            offset = d_sub(d_load(coordinates + j), d_load(median + j))
            d_store(center + j, d_add(d_load(center + j), d_mul(offset, d_broadcast(weight))))
