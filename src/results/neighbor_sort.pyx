# Sorting neighbors by (distance, row id), with a vectorized quicksort on abbreviated keys.
#
# A key has 30 bits: the leading bits in which the distances differ, then the neighbor's index. Neighbors whose
# abbreviated distances are equal are sorted again among themselves, by the next bits and finally by row id.

cdef enum:
    _KEY_BITS = 30
    SORT_KEY_BIAS = 1 << 24  # makes every key a normal float32, so that float comparisons order the keys
    _MAX_KEY_COUNT = 1 << 16  # longer inputs get a radix pass first
    _RADIX_BITS = 8
    _MAX_RANK_SORT_COUNT = 64  # the base case of the quicksort
    _MAX_INSERTION_SORT_COUNT = 8
    _MAX_SCALAR_COPY_COUNT = 4  # up to this count, a loop is faster than memcpy
    _DISTANCES_PER_CACHE_LINE = 8

cdef struct Neighbor:
    double distance
    int64_t row_id

cdef struct NeighborArrays:
    double* distances
    int64_t* row_ids


cdef inline Neighbor get_neighbor(NeighborArrays neighbors, Py_ssize_t i) noexcept nogil:
    return Neighbor(neighbors.distances[i], neighbors.row_ids[i])


cdef inline void set_neighbor(NeighborArrays neighbors, Py_ssize_t i, Neighbor neighbor) noexcept nogil:
    neighbors.distances[i] = neighbor.distance
    neighbors.row_ids[i] = neighbor.row_id


cdef inline NeighborArrays slice_neighbors(NeighborArrays neighbors, Py_ssize_t start) noexcept nogil:
    return NeighborArrays(neighbors.distances + start, neighbors.row_ids + start)


cdef inline void _prefetch_neighbors(NeighborArrays neighbors, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from count - 1 >= i > 0 by _DISTANCES_PER_CACHE_LINE:
        prefetch(neighbors.distances + i)
        prefetch(neighbors.row_ids + i)
    prefetch(neighbors.distances)
    prefetch(neighbors.row_ids)


cdef inline void _copy_neighbors(NeighborArrays target, NeighborArrays source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    if count > _MAX_SCALAR_COPY_COUNT:
        memcpy(target.distances, source.distances, count * sizeof(double))
        memcpy(target.row_ids, source.row_ids, count * sizeof(int64_t))
    else:
        for i in range(count):
            set_neighbor(target, i, get_neighbor(source, i))


cdef inline bint is_ordered_before(Neighbor a, Neighbor b) noexcept nogil:
    """Compare by (distance, row id), without a branch."""
    return (a.distance < b.distance) | ((a.distance == b.distance) & (a.row_id < b.row_id))


cdef inline uint32_t _choose_pivot(const uint32_t* keys, Py_ssize_t count) noexcept nogil:
    """Return the median of three keys that are a third of `count` apart, from a pseudo-random offset."""
    cdef Py_ssize_t offset = (mix_hash64(count) >> 48) & (count // 4)
    cdef uint32_t a = keys[offset], b = keys[count // 3 + offset], c = keys[2 * count // 3 + offset]
    return max(min(a, b), min(max(a, b), c))


cdef void sort_keys(uint32_t* keys, Py_ssize_t count, uint32_t* temp_keys, uint32_t* out) noexcept nogil:
    """Quicksort distinct keys into `out`. Overwrites `keys` and `temp_keys`, up to 2 * LANES items past their ends."""
    cdef uint32_t ranks[_MAX_RANK_SORT_COUNT + 2 * MAX_LANES]
    cdef uint32_t valid_mask, left_mask
    cdef Py_ssize_t i, left_count, right_count
    cdef f32v pivot
    while count > _MAX_RANK_SORT_COUNT:
        pivot = f_broadcast(bits_to_float(_choose_pivot(keys, count)))
        left_count = right_count = 0
        for i from 0 <= i < count by LANES:
            valid_mask = make_prefix_mask(min(count - i, <Py_ssize_t>LANES))
            left_mask = f_le(f_load(<float*>keys + i), pivot) & valid_mask
            i_compress_store(temp_keys + right_count, i_load(keys + i), valid_mask ^ left_mask)
            i_compress_store(keys + left_count, i_load(keys + i), left_mask)
            left_count += count_bits(left_mask)
            right_count += count_bits(valid_mask ^ left_mask)
        sort_keys(temp_keys, right_count, keys + left_count, out + left_count)
        count = left_count
    compute_key_ranks(keys, count, ranks)
    for i in range(count):
        out[ranks[i]] = keys[i]


cdef inline bint _try_insertion_sort(NeighborArrays neighbors, Py_ssize_t count, Py_ssize_t max_moves) noexcept nogil:
    """Sort in place. Return False, with the neighbors partly sorted, if that takes more than `max_moves` moves."""
    cdef Py_ssize_t i, j
    cdef Neighbor neighbor
    for i in range(1, count):
        if neighbors.distances[i - 1] < neighbors.distances[i]:
            continue
        neighbor = get_neighbor(neighbors, i)
        j = i
        while j > 0 and is_ordered_before(neighbor, get_neighbor(neighbors, j - 1)):
            set_neighbor(neighbors, j, get_neighbor(neighbors, j - 1))
            j -= 1
        set_neighbor(neighbors, j, neighbor)
        max_moves -= i - j
        if max_moves < 0:
            return False
    return True


cdef inline uint64_t _get_sort_bits(NeighborArrays neighbors, Py_ssize_t i, bint by_row_id) noexcept nogil:
    """Return the row id, or an integer that has the same order as the distance. -0.0 equals 0.0."""
    if by_row_id:
        return neighbors.row_ids[i] & INT64_MAX
    cdef uint64_t bits = read64(neighbors.distances + i), sign_bit = <uint64_t>1 << 63
    return 0 - bits if bits & sign_bit else bits | sign_bit  # sign_bit, minus or plus the bits of the magnitude


cdef inline int _get_range_bit_length(uint64_t min_bits, uint64_t max_bits) noexcept nogil:
    """The range of distances of both signs can exceed the 63 bits that get_bit_length takes."""
    return get_bit_length((max_bits - min_bits) >> 1) + 1


cdef inline uint64_t _get_leading_bits(
    NeighborArrays neighbors, Py_ssize_t i, bint by_row_id, uint64_t min_bits, int shift
) noexcept nogil:
    return (_get_sort_bits(neighbors, i, by_row_id) - min_bits) >> shift


cdef inline Py_ssize_t get_sort_key_capacity(Py_ssize_t count) noexcept nogil:
    """Return the length of each of the three key arrays in the workspace for sorting `count` neighbors."""
    return min(count, <Py_ssize_t>_MAX_KEY_COUNT) + 4 * MAX_LANES


cdef void _sort_in_place(
    NeighborArrays neighbors, Py_ssize_t count, NeighborArrays temp_neighbors, uint32_t* workspace, bint by_row_id
) noexcept nogil:
    _copy_neighbors(temp_neighbors, neighbors, count)
    _sort_neighbors(temp_neighbors, count, neighbors, workspace, by_row_id)


cdef void _sort_by_radix(
    NeighborArrays neighbors, Py_ssize_t count, NeighborArrays out, uint32_t* workspace, bint by_row_id,
    uint64_t min_bits, uint64_t max_bits,
) noexcept nogil:
    """Scatter the neighbors into buckets by their leading bits (one MSD radix pass), and sort each bucket."""
    cdef Py_ssize_t cursors[(1 << _RADIX_BITS) + 1]
    cdef Py_ssize_t i, bucket, bucket_size, bucket_start = 0
    cdef int shift = max(_get_range_bit_length(min_bits, max_bits) - _RADIX_BITS, 0)
    memset(cursors, 0, sizeof(cursors))
    for i in range(count):
        cursors[_get_leading_bits(neighbors, i, by_row_id, min_bits, shift) + 1] += 1
    for bucket in range(1 << _RADIX_BITS):
        cursors[bucket + 1] += cursors[bucket]
    for i in range(count):
        bucket = _get_leading_bits(neighbors, i, by_row_id, min_bits, shift)
        set_neighbor(out, cursors[bucket], get_neighbor(neighbors, i))
        cursors[bucket] += 1
    for bucket in range(1 << _RADIX_BITS):
        bucket_size = cursors[bucket] - bucket_start
        if 1 < bucket_size < count:
            _sort_in_place(slice_neighbors(out, bucket_start), bucket_size, neighbors, workspace, by_row_id)
        bucket_start += bucket_size


cdef void _sort_neighbors(
    NeighborArrays neighbors, Py_ssize_t count, NeighborArrays out, uint32_t* workspace, bint by_row_id
) noexcept nogil:
    """Sort into `out`, overwriting `neighbors`. `workspace` holds 3 * get_sort_key_capacity(count) keys."""
    cdef uint64_t min_bits = ~<uint64_t>0, max_bits = 0, leading_bits
    cdef Py_ssize_t i
    for i in range(count):
        min_bits = min(min_bits, _get_sort_bits(neighbors, i, by_row_id))
        max_bits = max(max_bits, _get_sort_bits(neighbors, i, by_row_id))
    if min_bits == max_bits and not by_row_id:
        _sort_neighbors(neighbors, count, out, workspace, True)
        return
    if count > _MAX_KEY_COUNT:
        _sort_by_radix(neighbors, count, out, workspace, by_row_id, min_bits, max_bits)
        return

    cdef int index_bits = get_bit_length(count)
    cdef int shift = max(_get_range_bit_length(min_bits, max_bits) + index_bits - _KEY_BITS, 0)
    cdef uint32_t index_mask = (1U << index_bits) - 1
    cdef uint32_t* sorted_keys = workspace + 2 * get_sort_key_capacity(count)
    for i in range(count):
        leading_bits = _get_leading_bits(neighbors, i, by_row_id, min_bits, shift)
        workspace[i] = SORT_KEY_BIAS + <uint32_t>((leading_bits << index_bits) | i)
    sort_keys(workspace, count, workspace + get_sort_key_capacity(count), sorted_keys)
    for i in range(count):
        set_neighbor(out, i, get_neighbor(neighbors, sorted_keys[i] & index_mask))

    # Two keys have equal leading bits if they differ only in their index bits.
    cdef uint32_t min_difference = 0xFFFFFFFFU
    for i in range(1, count):
        min_difference = min(min_difference, sorted_keys[i] ^ sorted_keys[i - 1])
    if min_difference >> index_bits or min_bits == max_bits:
        return
    cdef Py_ssize_t run_start = 0
    for i in range(1, count + 1):
        leading_bits = _get_leading_bits(out, run_start, by_row_id, min_bits, shift)
        if i < count and _get_leading_bits(out, i, by_row_id, min_bits, shift) == leading_bits:
            continue
        if i - run_start > _MAX_INSERTION_SORT_COUNT:
            _sort_in_place(slice_neighbors(out, run_start), i - run_start, neighbors, workspace, by_row_id)
        else:
            _try_insertion_sort(slice_neighbors(out, run_start), i - run_start, INT32_MAX)
        run_start = i
