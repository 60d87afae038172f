# Clustering a sample for a CentroidPartitioner. The first seeds are drawn as in k-means++ (Arthur and Vassilvitskii,
# 2007). Farthest-first traversal (Gonzalez, 1985) then adds seeds for as long as it finds clusters that have none.

cdef enum:
    # Seeding stops after this many consecutive seeds that start no cluster. One is not enough, because a cluster with
    # a single row in the sample also looks redundant.
    _MAX_REDUNDANT_SEEDS = 6
    _MAX_WEIGHT_RATIO = 100  # caps a row's sampling weight relative to the median, so that outliers count less
    _SEEDING_VECTORS = 4  # vectors of rows whose distances are accumulated together

cdef struct _Seeding:
    const float* columns  # of the sample, `stride` apart
    Py_ssize_t row_count, dims, stride
    # For each row:
    int32_t* assignments  # the index of its nearest seed
    float* seed_distances  # its squared distance to that seed
    float* new_distances  # its squared distance to the newest seed


cdef Py_ssize_t _sample_seed_row(const _Seeding* seeding, float uniform_sample) noexcept nogil:
    """Draw a row with probability proportional to its capped squared distance, by inverting the cumulative sum."""
    cdef Py_ssize_t i, count = seeding.row_count
    cdef float* weights = seeding.seed_distances
    cdef float max_weight = _MAX_WEIGHT_RATIO * select_approximate_kth(weights, count, count // 2 + 1)
    cdef f32v totals = f_broadcast(0)
    cdef float remaining_weight, vector_weight
    for i from 0 <= i <= count - LANES by LANES:
        totals = f_add(totals, f_min(f_load(weights + i), f_broadcast(max_weight)))
    remaining_weight = uniform_sample * f_reduce_add(totals)
    for i from 0 <= i <= count - LANES by LANES:
        vector_weight = f_reduce_add(f_min(f_load(weights + i), f_broadcast(max_weight)))
        if vector_weight > remaining_weight:
            break
        remaining_weight -= vector_weight
    while i < count - 1 and remaining_weight >= min(weights[i], max_weight):
        remaining_weight -= min(weights[i], max_weight)
        i += 1
    return min(i, count - 1)


cdef Py_ssize_t _find_farthest_row(const _Seeding* seeding) noexcept nogil:
    cdef Py_ssize_t i, farthest_row = 0
    cdef float max_distance = 0
    for i in range(seeding.row_count):
        if seeding.seed_distances[i] > max_distance:
            farthest_row = i
            max_distance = seeding.seed_distances[i]
    return farthest_row


cdef void _compute_new_distances(_Seeding* seeding, Py_ssize_t seed_row) noexcept nogil:
    cdef Py_ssize_t i, j, v
    cdef const float* column
    cdef f32v difference
    cdef f32v sums[_SEEDING_VECTORS]
    for i from 0 <= i < seeding.row_count by _SEEDING_VECTORS * LANES:
        for v in range(_SEEDING_VECTORS):
            sums[v] = f_broadcast(0)
        for j in range(seeding.dims):
            column = seeding.columns + j * seeding.stride
            for v in range(_SEEDING_VECTORS):
                difference = f_sub(f_load(column + i + v * LANES), f_broadcast(column[seed_row]))
                sums[v] = f_accumulate(sums[v], difference, True)
        for v in range(_SEEDING_VECTORS):
            f_store(seeding.new_distances + i + v * LANES, sums[v])


cdef bint _is_new_cluster(const _Seeding* seeding, Py_ssize_t seed_row) noexcept nogil:
    """Return whether a seed halves another row's distance, or is twice as far out as most rows of its own cluster."""
    cdef Py_ssize_t i
    cdef int32_t improved_count = 0, cluster_size = 0, inner_count = 0, cluster = seeding.assignments[seed_row]
    cdef float seed_distance = seeding.seed_distances[seed_row]
    cdef bint is_in_cluster
    for i in range(seeding.row_count):  # the distances are squared, so a factor of 2 is 4
        is_in_cluster = seeding.assignments[i] == cluster
        improved_count += 4 * seeding.new_distances[i] < seeding.seed_distances[i]
        cluster_size += is_in_cluster
        inner_count += is_in_cluster & (4 * seeding.seed_distances[i] < seed_distance)
    return improved_count > 1 or 2 * inner_count > cluster_size  # the seed always improves its own distance


cdef inline void _assign_to_new_seed(_Seeding* seeding, Py_ssize_t seed) noexcept nogil:
    cdef Py_ssize_t i
    cdef int32_t* assignments = seeding.assignments
    cdef float* seed_distances = seeding.seed_distances
    cdef const float* new_distances = seeding.new_distances
    for i in range(seeding.row_count):
        assignments[i] = seed if new_distances[i] < seed_distances[i] else assignments[i]
        seed_distances[i] = min(new_distances[i], seed_distances[i])


def assign_kmeans_seeds(const float[:, ::1] points, const double[::1] uniform_samples, Py_ssize_t min_seed_count):
    """Choose seeds among `points`, and return the index of each point's nearest seed.

    `uniform_samples` are in [0, 1). Their number is the maximum number of seeds.
    """
    cdef Scratch scratch = Scratch()
    cdef Py_ssize_t i, j, seed, seed_row, redundant_count = 0, row_count = points.shape[0], dims = points.shape[1]
    cdef Py_ssize_t stride = round_up_to_lanes(row_count) + (_SEEDING_VECTORS + 1) * MAX_LANES
    cdef float* columns = <float*>scratch.allocate_zeros(stride * (dims + 2) * sizeof(float))
    assignments = np.zeros(row_count, np.int32)
    cdef _Seeding seeding = _Seeding(
        columns=columns,
        row_count=row_count,
        dims=dims,
        stride=stride,
        assignments=<int32_t*>get_writable_pointer(assignments),
        seed_distances=columns + dims * stride,
        new_distances=columns + (dims + 1) * stride,
    )
    with nogil:
        for i in range(row_count):
            seeding.seed_distances[i] = FLOAT_MAX
            for j in range(dims):
                columns[j * stride + i] = points[i, j]
        for seed in range(uniform_samples.shape[0]):
            if seed == 0:
                seed_row = 0
            elif seed < min_seed_count:
                seed_row = _sample_seed_row(&seeding, uniform_samples[seed])
            else:
                seed_row = _find_farthest_row(&seeding)
            _compute_new_distances(&seeding, seed_row)
            if seed < min_seed_count or _is_new_cluster(&seeding, seed_row):
                redundant_count = 0
            else:
                redundant_count += 1
            if redundant_count == _MAX_REDUNDANT_SEEDS:
                break
            _assign_to_new_seed(&seeding, seed)
    return assignments
