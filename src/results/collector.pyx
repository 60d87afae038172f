# The top-k collector: a buffer that is sorted and truncated when it fills (faiss: ReservoirTopN).
# The tie rule is implemented here and only here: of two rows at the same distance, the lower row id comes first.

cdef enum:
    _MAX_UNAMORTIZED_TIES = 32
    _MIN_FLUSH_COUNT = 1 << 14

cdef int64_t UNLIMITED_BUDGET = INT64_MAX // 2

cdef struct Collector:
    NeighborArrays neighbors  # padded by one vector past `capacity`
    NeighborArrays temp_neighbors  # of the same size, for sorting
    uint32_t* sort_workspace
    Py_ssize_t count, capacity
    Py_ssize_t sorted_count  # the length of the sorted prefix of `neighbors`
    Neighbor worst_neighbor  # the last neighbor, or (its distance or the radius, INT64_MAX); no later row is kept
    Py_ssize_t k  # 0 to keep every row within the radius
    Py_ssize_t max_count  # above k, rows at the distance of the k-th are kept until the result has this many
    Py_ssize_t large_group_size  # see KernelRequest; 0 if every duplicate is added
    void* flush_callback  # see KernelRequest; a borrowed callable, or NULL
    bint skips_sort  # the result of a radius search may be in any order
    int64_t refinement_budget  # how many more rows a search may offer, besides those that are kept
    bint is_abandoned  # the search stopped at that limit, so neighbors may be missing
    RowFilter row_filter
    void* scratch  # a borrowed Scratch, from which the arrays grow


cdef inline void sort_and_truncate(Collector* collector) noexcept nogil:
    """Sort the neighbors, drop those after the k-th and its ties, and update `worst_neighbor`."""
    cdef Py_ssize_t i, kept_count = collector.k, max_count = collector.k, count = collector.count
    cdef const double* distances = collector.neighbors.distances
    cdef int64_t descent_count = 0
    cdef bint is_nearly_sorted
    if count == collector.sorted_count:
        return
    for i in range(max(collector.sorted_count, 1), count):
        descent_count += not distances[i - 1] < distances[i]
    if descent_count:
        is_nearly_sorted = 8 * descent_count <= count + 8
        if not (is_nearly_sorted and _try_insertion_sort(collector.neighbors, count, count)):
            _sort_neighbors(collector.neighbors, count, collector.temp_neighbors, collector.sort_workspace, False)
            collector.neighbors, collector.temp_neighbors = collector.temp_neighbors, collector.neighbors
            distances = collector.neighbors.distances
    if 0 < kept_count <= count:
        if distances[kept_count - 1] < INFINITY:  # rows at infinite distance are not tied with each other
            max_count = collector.max_count
        while kept_count < min(count, max_count) and distances[kept_count] == distances[kept_count - 1]:
            kept_count += 1
        collector.worst_neighbor = get_neighbor(collector.neighbors, kept_count - 1)
        if kept_count < max_count:
            collector.worst_neighbor.row_id = INT64_MAX
        count = kept_count
    collector.sorted_count = collector.count = count


cdef inline void sort_if_amortized(Collector* collector) noexcept nogil:
    """`sort_and_truncate`, unless the ties far outnumber the new neighbors: sorting them each time is quadratic."""
    cdef Py_ssize_t tie_count = collector.sorted_count - collector.k
    if collector.count - collector.sorted_count + _MAX_UNAMORTIZED_TIES >= tie_count:
        sort_and_truncate(collector)


cdef int resize_collector(Collector* collector, Py_ssize_t capacity) except -1 nogil:
    # One allocation holds four arrays of 8-byte items (distances and row ids, twice), then the sort workspace.
    cdef Py_ssize_t stride = round_up_to_lanes(capacity + D_LANES)
    cdef Py_ssize_t size_bytes = 2 * stride * sizeof(Neighbor) + 3 * get_sort_key_capacity(capacity) * sizeof(uint32_t)
    cdef double* block = <double*>(<Scratch>collector.scratch).allocate(size_bytes)
    cdef NeighborArrays neighbors = NeighborArrays(block, <int64_t*>block + stride)
    _copy_neighbors(neighbors, collector.neighbors, collector.count)
    collector.neighbors = neighbors
    collector.temp_neighbors = slice_neighbors(neighbors, 2 * stride)
    collector.sort_workspace = <uint32_t*>(block + 4 * stride)
    collector.capacity = capacity
    return 0


cdef int _flush_collector(Collector* collector) except -1 with gil:
    """Pass the neighbors of a radius search to `flush_callback`, and drop them."""
    cdef Py_ssize_t count = collector.count
    collector.count = collector.sorted_count = 0
    if collector.is_abandoned:  # the next filter finds them again
        return 0
    collector.refinement_budget = UNLIMITED_BUDGET  # a restart would report them twice
    distances = np.empty(count)
    row_ids = np.empty(count, np.int64)
    memcpy(<void*>get_writable_pointer(distances), collector.neighbors.distances, count * sizeof(double))
    memcpy(<void*>get_writable_pointer(row_ids), collector.neighbors.row_ids, count * sizeof(int64_t))
    (<object>collector.flush_callback)(distances, row_ids)
    return 0


cdef int ensure_collector_capacity(Collector* collector, Py_ssize_t extra_count) except -1 nogil:
    """Free or allocate space for `extra_count` more neighbors, with enough margin to amortize the sort."""
    if collector.k:
        sort_and_truncate(collector)
    elif collector.flush_callback != NULL and collector.count >= _MIN_FLUSH_COUNT:
        _flush_collector(collector)
    if 3 * collector.count // 2 + extra_count >= collector.capacity:
        resize_collector(collector, 2 * collector.capacity + extra_count)
    return 0


cdef inline bint _append_neighbor(Collector* collector, Neighbor neighbor) noexcept nogil:
    """Write unconditionally and advance `count` conditionally, which needs no branch."""
    cdef bint is_better = is_ordered_before(neighbor, collector.worst_neighbor)
    set_neighbor(collector.neighbors, collector.count, neighbor)
    collector.count += is_better & is_row_allowed(collector.row_filter, neighbor.row_id)
    return is_better


cdef inline int add_neighbor(Collector* collector, double distance, int64_t row_id) except -1 nogil:
    """Return whether the row is ordered before `worst_neighbor`, even if the row filter rejects it."""
    if collector.count == collector.capacity:
        ensure_collector_capacity(collector, 1)
    return _append_neighbor(collector, Neighbor(distance, row_id))


cdef inline void add_written_neighbors(Collector* collector, Py_ssize_t count) noexcept nogil:
    """Add the `count` neighbors that the caller wrote to `collector.neighbors`, from index `collector.count`."""
    cdef Collector local  # a copy that the compiler can keep in registers
    cdef Py_ssize_t i
    if collector.worst_neighbor.distance == INFINITY and _allows_all_rows(collector.row_filter):
        collector.count += count  # sort_and_truncate drops the excess
        return
    local.neighbors = collector.neighbors
    local.count = collector.count
    local.row_filter = collector.row_filter
    local.worst_neighbor = Neighbor(collector.worst_neighbor.distance, collector.worst_neighbor.row_id)
    for i in range(local.count, local.count + count):
        _append_neighbor(&local, get_neighbor(local.neighbors, i))
    collector.count = local.count


cdef inline void update_single_neighbor(Collector* collector, Neighbor neighbor) noexcept nogil:
    """Add a neighbor to a sorted collector with k = 1 and no ties, whose result is `worst_neighbor` itself.

    `finalize_single_neighbor` must follow. Masks select the result, because a branch would be mispredicted.
    """
    cdef Neighbor* best = &collector.worst_neighbor
    cdef bint is_better = is_ordered_before(neighbor, best[0]) & is_row_allowed(collector.row_filter, neighbor.row_id)
    cdef int64_t replace_mask = -<int64_t>is_better
    cdef int64_t distance_bits = read64(&best.distance)
    distance_bits ^= (distance_bits ^ read64(&neighbor.distance)) & replace_mask
    memcpy(&best.distance, &distance_bits, sizeof(double))
    best.row_id ^= (best.row_id ^ neighbor.row_id) & replace_mask


cdef inline void finalize_single_neighbor(Collector* collector) noexcept nogil:
    set_neighbor(collector.neighbors, 0, Neighbor(collector.worst_neighbor.distance, collector.worst_neighbor.row_id))
    collector.sorted_count = collector.count = collector.worst_neighbor.row_id != INT64_MAX


cdef inline void reset_collector(Collector* collector, double radius, RowFilter row_filter) noexcept nogil:
    collector.count = collector.sorted_count = 0
    collector.worst_neighbor = Neighbor(radius, INT64_MAX)
    collector.row_filter = row_filter
    collector.refinement_budget = UNLIMITED_BUDGET
    collector.is_abandoned = False
