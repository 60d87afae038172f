# The state of a packet (packet_traversal.pyx): LANES queries, their offsets in a frame, and each one's best rows.
# Each lane keeps its best rows sorted with minimum and maximum operations alone.

cdef enum:
    _MAX_PACKET_K = 256  # keeping the lanes sorted costs O(k**2), so single-query traversal is faster above this
    _MAX_EXTRA_SLOTS = 48
    _EXTRA_SLOT_INCREMENT = 4
    _MAX_PACKET_CANDIDATES = 4096  # of one lane; a key holds a candidate's index in its low bits
    _MAX_FINITE_FLOAT_BITS = 0x7F7FFFFF  # as a key, this is above every threshold and still not NaN
    _LEAF_PAIR_BATCH_SIZE = 32  # larger batches are filtered with older thresholds
    _MAX_LEAF_PAIRS = _LEAF_PAIR_BATCH_SIZE + MAX_LANES
    _MAX_NEW_CANDIDATES = _LEAF_PAIR_BATCH_SIZE * LEAF_SIZE  # of one lane, between two merges

cdef struct _TreePacket:
    const _TreeData* tree
    const RowStorage* storage
    SearchContext* context
    Py_ssize_t effective_k
    QueryState* states
    Py_ssize_t query_count
    bint shares_conditions  # if the request has conditions: all queries have the same keys
    # The distinct leaves that contain the queries. They are scanned first.
    int32_t assigned_leaves[LANES]
    Py_ssize_t assigned_leaf_count
    # One value for each lane:
    float thresholds[LANES]  # -infinity in an unused lane
    float query_errors[LANES]  # twice get_query_error, plus what a projection omits
    float total_errors[LANES]  # that, plus _Traversal's `max_frame_error`
    double interior_thresholds[LANES]  # as in _Traversal
    double* coordinates  # one vector for each axis
    # For the top frame and then for `current_frame`: a vector of offsets for each axis, then the negated frame error.
    float* frame_offsets
    Py_ssize_t current_frame
    # The leaves of `current_frame` that await filtering for one query, each as leaf * LANES + lane.
    uint32_t leaf_pairs[_MAX_LEAF_PAIRS]
    Py_ssize_t leaf_pair_count
    # Vector i holds each lane's candidate i. A count above _MAX_PACKET_CANDIDATES means that they overflowed.
    int32_t* candidate_positions
    Py_ssize_t candidate_count
    # A key is a lower bound, rounded down, with the candidate's index in the low bits.
    float* best_keys  # slot i is a vector of each lane's i-th smallest key
    Py_ssize_t slot_count
    Py_ssize_t extra_slot_count  # adapts to how common ties were in earlier packets
    float* pending_keys  # vectors that are not yet merged into `best_keys`
    Py_ssize_t pending_count


cdef _TreePacket* _create_tree_packet(const _TreeData* tree, const RowStorage* storage, Scratch scratch) except NULL:
    cdef _TreePacket* packet = <_TreePacket*>scratch.allocate(sizeof(_TreePacket))
    cdef Py_ssize_t vector_bytes = LANES * sizeof(float)
    cdef Py_ssize_t position_vector_count = _MAX_PACKET_CANDIDATES + _MAX_NEW_CANDIDATES
    packet.tree = tree
    packet.storage = storage
    packet.extra_slot_count = 0
    packet.coordinates = <double*>scratch.allocate(tree.dims * LANES * sizeof(double))
    packet.frame_offsets = <float*>scratch.allocate(2 * (tree.dims + 1) * vector_bytes)
    packet.best_keys = <float*>scratch.allocate(2 * _MAX_PACKET_K * vector_bytes)
    packet.pending_keys = <float*>scratch.allocate((_MAX_NEW_CANDIDATES + 2 * BITONIC_BLOCK_SIZE) * vector_bytes)
    packet.candidate_positions = <int32_t*>scratch.allocate(position_vector_count * vector_bytes)
    return packet


cdef inline bint _has_overflowed(const _TreePacket* packet) noexcept nogil:
    return packet.candidate_count > _MAX_PACKET_CANDIDATES


cdef inline f32v _compute_packet_offsets(
    _TreePacket* packet, Py_ssize_t frame, float* offsets, bint is_l2
) noexcept nogil:
    """Write the queries' offsets from a frame's origin and their negated frame errors. Return the errors."""
    cdef const double* origin = _get_frame_origin(packet.tree, frame)
    cdef const double* coordinates
    cdef f64v axis_origin
    cdef f32v offset, errors, total = f_broadcast(0)
    cdef Py_ssize_t j
    for j in range(packet.tree.dims):
        coordinates = packet.coordinates + j * LANES
        axis_origin = d_broadcast(origin[j])
        offset = f_from_doubles(
            d_sub(d_load(coordinates), axis_origin), d_sub(d_load(coordinates + D_LANES), axis_origin)
        )
        f_store(offsets + j * LANES, offset)
        total = f_accumulate(total, offset, is_l2)
    errors = f_mul(total, f_broadcast(get_frame_error_ratio(is_l2)))
    f_store(offsets + packet.tree.dims * LANES, f_sub(f_broadcast(0), errors))
    return errors


cdef inline float* _get_local_offsets(const _TreePacket* packet) noexcept nogil:
    return packet.frame_offsets + (packet.tree.dims + 1) * LANES


cdef inline const float* _enter_packet_frame(_TreePacket* packet, Py_ssize_t frame, bint is_l2) noexcept nogil:
    """Return the queries' offsets in a frame, which are recomputed if it is another partition's than last time."""
    cdef const _TreeData* tree = packet.tree
    cdef float* offsets = _get_local_offsets(packet)
    cdef f32v errors
    if frame == tree.partition_count:
        return packet.frame_offsets
    if frame != packet.current_frame:
        packet.current_frame = frame
        errors = _compute_packet_offsets(packet, frame, offsets, is_l2)
        errors = f_fma(errors, f_broadcast(2), f_load(packet.query_errors))
        f_store(packet.total_errors, f_max(f_load(packet.total_errors), errors))
    return offsets


cdef inline void _reset_packet_keys(_TreePacket* packet) noexcept nogil:
    cdef Py_ssize_t i
    # A lane is complete only if its last slot fails the threshold, so there are more slots than k.
    packet.slot_count = packet.effective_k + 1 + packet.effective_k // 8 + packet.extra_slot_count
    if packet.slot_count >= 2 * BITONIC_BLOCK_SIZE:
        packet.slot_count = ceil_div(packet.slot_count, BITONIC_BLOCK_SIZE) * BITONIC_BLOCK_SIZE
    for i in range(packet.slot_count):
        f_store(packet.best_keys + i * LANES, f_broadcast(INFINITY))


cdef inline i32v _make_packet_keys(f32v bounds, Py_ssize_t candidate_index) noexcept nogil:
    cdef f32v normal_bounds = f_max(bounds, f_broadcast(2e-38))  # keys may be compared as floats
    cdef i32v rounded_bounds = i_and(f_to_bits(normal_bounds), i_broadcast(_get_key_bound_mask(_MAX_PACKET_CANDIDATES)))
    return i_add(rounded_bounds, i_broadcast(candidate_index))


cdef inline void _update_packet_thresholds(_TreePacket* packet) noexcept nogil:
    """Apply update_threshold_from_upper_bound to each lane's k-th key."""
    cdef double tolerance = packet.tree.relative_tolerance_factor
    # The index in a key replaces the low bits of a 23-bit mantissa. This factor makes up for twice that.
    cdef float key_rounding_factor = 1 + 2.0 * _MAX_PACKET_CANDIDATES / 2 ** 23
    cdef f32v kth_keys = f_load(packet.best_keys + (packet.effective_k - 1) * LANES)
    cdef f32v upper_bounds = f_fma(kth_keys, f_broadcast(key_rounding_factor), f_load(packet.total_errors))
    upper_bounds = f_fma(upper_bounds, f_broadcast(tolerance * tolerance * tolerance), f_broadcast(UNDERFLOW_MARGIN))
    f_store(packet.thresholds, f_min(f_load(packet.thresholds), upper_bounds))


cdef void _merge_pending_keys(_TreePacket* packet, bint is_final) noexcept nogil:
    """Merge pending keys into the slots, and update the thresholds.

    With many slots, keys that do not fill a bitonic block stay pending, unless `is_final`.
    """
    cdef Py_ssize_t i, used_slot_count, merged_count = 0, count = packet.pending_count, slot_count = packet.slot_count
    cdef Py_ssize_t previous_count = packet.candidate_count - packet.pending_count
    cdef float* keys = packet.pending_keys
    if slot_count >= 2 * BITONIC_BLOCK_SIZE:
        while count - merged_count >= BITONIC_BLOCK_SIZE:
            used_slot_count = min(slot_count, previous_count + merged_count + BITONIC_BLOCK_SIZE)
            merge_bitonic_block(packet.best_keys, used_slot_count, keys + merged_count * LANES)
            merged_count += BITONIC_BLOCK_SIZE
    if slot_count < 4 * BITONIC_BLOCK_SIZE or is_final:
        insert_lane_keys(packet.best_keys, slot_count, keys + merged_count * LANES, count - merged_count)
        merged_count = count
    packet.pending_count = count - merged_count
    if merged_count:
        for i in range(packet.pending_count):
            f_store(keys + i * LANES, f_load(keys + (merged_count + i) * LANES))
    _update_packet_thresholds(packet)


cdef inline void _add_pending_keys(_TreePacket* packet, Py_ssize_t new_count) noexcept nogil:
    """Add `new_count` vectors of keys and positions, which the caller wrote after the existing ones."""
    packet.candidate_count += new_count
    if not _has_overflowed(packet):
        packet.pending_count += new_count
        _merge_pending_keys(packet, False)


cdef inline uint32_t _copy_packet_candidates(_TreePacket* packet) noexcept nogil:
    """Give each query its threshold and, if its slots hold them all, its candidates. Return the mask of the others."""
    cdef const uint32_t* keys = <const uint32_t*>packet.best_keys
    cdef uint32_t passing_counts[LANES]
    cdef uint32_t unfinished_mask = 0, bound_mask = _get_key_bound_mask(_MAX_PACKET_CANDIDATES)
    cdef QueryState* states = packet.states
    cdef Py_ssize_t i, lane, candidate_index
    cdef int32_t* positions
    cdef i32v totals = i_broadcast(0)
    cdef i32v key_limits = i_and(i_load(packet.thresholds), i_broadcast(bound_mask))
    key_limits = i_add(key_limits, i_broadcast(_MAX_PACKET_CANDIDATES))  # the smallest key that fails the threshold
    for i in range(packet.slot_count):
        totals = i_count_less(totals, i_load(keys + i * LANES), key_limits)
    i_store(passing_counts, totals)
    for lane in range(packet.query_count):
        states[lane].threshold = packet.thresholds[lane]
        if passing_counts[lane] == packet.slot_count or _has_overflowed(packet):
            unfinished_mask |= 1 << lane
            continue
        states[lane].candidate_count = passing_counts[lane]
        positions = states[lane].positions
        for i in range(passing_counts[lane]):
            candidate_index = keys[i * LANES + lane] % _MAX_PACKET_CANDIDATES
            positions[i] = packet.candidate_positions[candidate_index * LANES + lane]
        if should_refine_incrementally(states + lane):
            for i in range(passing_counts[lane]):
                states[lane].lower_bounds[i] = bits_to_float(keys[i * LANES + lane] & bound_mask)
    return unfinished_mask


cdef inline uint32_t _finish_packet_keys(_TreePacket* packet) noexcept nogil:
    """Hand over the candidates, and return the mask of the queries that need a single-query traversal."""
    if packet.pending_count and not _has_overflowed(packet):
        _merge_pending_keys(packet, True)
    cdef uint32_t unfinished_mask = _copy_packet_candidates(packet)
    if count_bits(unfinished_mask) > 1 and not _has_overflowed(packet):  # ties are common in these rows
        packet.extra_slot_count = min(packet.extra_slot_count + _EXTRA_SLOT_INCREMENT, <Py_ssize_t>_MAX_EXTRA_SLOTS)
    elif not unfinished_mask and packet.extra_slot_count:
        packet.extra_slot_count -= 1
    return unfinished_mask
