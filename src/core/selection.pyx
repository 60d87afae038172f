# Selection by counting: enumeration ranking for short arrays, and an interpolation search for a cutoff (fuzzy
# partitioning) for long ones. Comparing whole vectors does more work than quickselect or insertion sort, but has no
# data-dependent branch to mispredict. These functions may overwrite up to 2 * LANES values past the end of their input.

cdef enum:
    MAX_RANK_COUNT = 2 * LANES  # up to this count, ranking every value is faster than searching for a cutoff
    _MAX_INTERPOLATION_STEPS = 6  # after these, every other step bisects
    _VALUES_PER_SURPLUS = 8  # an approximate selection of k values may keep k // 8 + 1 more


cdef inline void compute_vector_ranks(
    const uint32_t* keys, Py_ssize_t count, Py_ssize_t start, Py_ssize_t vector_count, i32v* ranks
) noexcept nogil:
    """For each key in `vector_count` <= 2 vectors from keys[start], count the smaller ones among all `count` keys."""
    cdef i32v ranked_keys[2]
    cdef i32v odd_ranks[2]  # a second accumulator, which halves the dependency chain
    cdef Py_ssize_t i, v
    for v in range(vector_count):
        ranked_keys[v] = i_load(keys + start + v * LANES)
        ranks[v] = odd_ranks[v] = i_broadcast(0)
    for i in range(0, count, 2):
        for v in range(vector_count):
            ranks[v] = i_count_less(ranks[v], i_broadcast(keys[i]), ranked_keys[v])
            odd_ranks[v] = i_count_less(odd_ranks[v], i_broadcast(keys[i + 1]), ranked_keys[v])
    for v in range(vector_count):
        ranks[v] = i_add(ranks[v], odd_ranks[v])


cdef inline void compute_key_ranks(uint32_t* keys, Py_ssize_t count, uint32_t* out) noexcept nogil:
    """Write the number of keys smaller than keys[i] to out[i]. All keys must be below 2**31."""
    cdef i32v ranks[2]
    cdef Py_ssize_t start = 0
    keys[count] = INT32_MAX  # a sentinel, because keys are read in pairs
    while count - start > LANES:
        compute_vector_ranks(keys, count, start, 2, ranks)
        i_store(out + start, ranks[0])
        i_store(out + start + LANES, ranks[1])
        start += 2 * LANES
    if start < count:
        compute_vector_ranks(keys, count, start, 1, ranks)
        i_store(out + start, ranks[0])


cdef inline float select_kth_by_rank(
    const float* values, Py_ssize_t count, Py_ssize_t k, Py_ssize_t vector_count
) noexcept nogil:
    """Return the k-th smallest of `count` non-negative values, which fit in `vector_count` <= 2 vectors."""
    cdef i32v ranks[2]
    cdef f32v smallest_k, kth = f_broadcast(0)
    cdef Py_ssize_t v
    compute_vector_ranks(<const uint32_t*>values, count, 0, vector_count, ranks)
    for v in range(vector_count):
        smallest_k = f_select_le(i_to_float(ranks[v]), f_broadcast(k - 1), f_load(values + v * LANES), f_broadcast(0))
        kth = f_max(kth, smallest_k)
    return f_reduce_max(kth)


cdef inline Py_ssize_t count_at_most(const float* values, Py_ssize_t count, float cutoff) noexcept nogil:
    cdef Py_ssize_t i, total = 0
    for i from 0 <= i < count by LANES:
        total += count_bits(f_le(f_load(values + i), f_broadcast(cutoff)))
    return total


cdef inline void _tighten_bracket(const float* values, Py_ssize_t count, float* low, float* high) noexcept nogil:
    """Set `low` to the smallest value above it, and `high` to the largest value that is not above it."""
    cdef f32v value, minimum = f_broadcast(INFINITY), maximum = f_broadcast(-INFINITY)
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        value = f_load(values + i)
        minimum = f_min(minimum, f_select_le(value, f_broadcast(low[0]), f_broadcast(INFINITY), value))
        maximum = f_max(maximum, f_select_le(value, f_broadcast(high[0]), value, f_broadcast(-INFINITY)))
    low[0] = f_reduce_min(minimum)
    high[0] = f_reduce_max(maximum)


cdef inline float _bisect_bit_patterns(float low, float high) noexcept nogil:
    """Return the float whose bit pattern is midway between those of `low` and `high`, or 0 if their signs differ."""
    if low < 0 < high:
        return 0
    cdef float midpoint = bits_to_float((float_to_bits(fabsf(low)) + float_to_bits(fabsf(high))) // 2)
    return -midpoint if low < 0 else midpoint


cdef float select_cutoff(
    const float* values, Py_ssize_t count, Py_ssize_t min_count, Py_ssize_t max_count
) noexcept nogil:
    """Return a cutoff with `min_count` to `max_count` values at or below it.

    If ties make that impossible, return the `min_count`-th smallest value. The last vector of `values` must be padded
    with infinity.
    """
    # Invariant: the result is in [low, high]. `rejected_cutoff` keeps `low_count` values, which is too few, and
    # `high` keeps `high_count`.
    cdef float rejected_cutoff = -INFINITY, low = rejected_cutoff, high = FLOAT_MAX, cutoff
    cdef float target_count = 0.5 * (min_count + max_count)
    cdef Py_ssize_t kept_count, low_count = 0, high_count = count, step_count = 0
    cdef bint is_stalled = True
    while True:
        if is_stalled:
            low = rejected_cutoff
            _tighten_bracket(values, count, &low, &high)
        if low >= high or high_count <= max_count:
            return high
        cutoff = low + (high - low) * ((target_count - low_count) / (high_count - low_count))
        step_count += 1
        # Interpolation converges slowly on skewed values. Bisection ends within 33 of its own steps.
        if step_count > _MAX_INTERPOLATION_STEPS and step_count % 2:
            cutoff = _bisect_bit_patterns(low, high)
        if not cutoff < high:
            cutoff = low
        kept_count = count_at_most(values, count, cutoff)
        if min_count <= kept_count <= max_count:
            return cutoff
        is_stalled = (kept_count == low_count) | (kept_count == high_count)
        if kept_count < min_count:
            rejected_cutoff = low = cutoff
            low_count = kept_count
        else:
            high = cutoff
            high_count = kept_count


cdef inline float select_approximate_kth(
    float* values, Py_ssize_t count, Py_ssize_t k, Py_ssize_t values_per_surplus=_VALUES_PER_SURPLUS
) noexcept nogil:
    """Return a cutoff that keeps k <= count of the non-negative `values`, or slightly more."""
    cdef f32v minimum = f_broadcast(INFINITY)
    cdef Py_ssize_t i
    f_store(values + count, minimum)
    if k == 1:
        for i from 0 <= i < count by LANES:
            minimum = f_min(minimum, f_load(values + i))
        return f_reduce_min(minimum)
    if count <= LANES:
        return select_kth_by_rank(values, count, k, 1)
    if count <= MAX_RANK_COUNT:
        return select_kth_by_rank(values, count, k, 2)
    return select_cutoff(values, count, k, k + k // values_per_surplus + 1)
