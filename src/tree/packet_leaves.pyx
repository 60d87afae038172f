# The two ways in which a packet filters a leaf. Both compute the bounds of traversal.pyx.
#
#   for all lanes   A vector holds one row's bound for each query. This suits a leaf that most of the queries need.
#   by leaf pairs   A pair is a leaf and one query that needs it, and a vector holds the bounds of LANES rows. Pairs are
#                   filtered in batches, stage by stage, so that no branch depends on one pair.

cdef enum:
    _PACKET_UNROLL = 8  # rows or children whose bounds are accumulated together


cdef uint32_t _apply_packet_conditions(
    const _TreePacket* packet, Py_ssize_t first_position, uint32_t row_mask, float* bounds
) noexcept nogil:
    """Return the rows of `row_mask` that some lane allows, and make their `bounds` fail in the other lanes."""
    cdef uint32_t lane_mask, allowed_lanes, allowed_rows = 0
    cdef int bit, lane
    cdef Py_ssize_t row
    cdef f32v bound, rejected_bound = f_broadcast(bits_to_float(_MAX_FINITE_FLOAT_BITS))
    while row_mask:
        bit = find_lowest_bit(row_mask)
        row_mask &= row_mask - 1
        row = LEAF_SIZE - 1 - bit
        if packet.shares_conditions:
            allowed_rows |= <uint32_t>is_position_allowed(packet.states, first_position + row) << bit
            continue
        bound = f_load(bounds + row * LANES)
        lane_mask = f_le(bound, f_load(packet.thresholds))
        allowed_lanes = 0
        while lane_mask:
            lane = find_lowest_bit(lane_mask)
            lane_mask &= lane_mask - 1
            allowed_lanes |= <uint32_t>is_position_allowed(packet.states + lane, first_position + row) << lane
        f_store(bounds + row * LANES, f_select_lanes(allowed_lanes, bound, rejected_bound))
        allowed_rows |= <uint32_t>(allowed_lanes != 0) << bit
    return allowed_rows


cdef inline void _filter_leaf_with_packet(_TreePacket* packet, Py_ssize_t leaf, bint is_l2) noexcept nogil:
    cdef Py_ssize_t dims = packet.tree.dims
    cdef const _LeafMetadata* metadata = packet.tree.leaf_metadata + leaf
    cdef const float* points = _get_leaf_coordinates(packet.tree, leaf)
    cdef const float* offsets = _enter_packet_frame(packet, metadata.frame, is_l2)
    cdef float bounds[LEAF_SIZE * LANES]
    cdef float* keys = packet.pending_keys + packet.pending_count * LANES
    cdef f32v sums[_PACKET_UNROLL]
    cdef f32v thresholds = f_load(packet.thresholds), offset
    cdef Py_ssize_t start, i, j, new_count = 0, old_count = packet.candidate_count
    cdef Py_ssize_t first_position = metadata.first_position
    cdef Matrix rows = packet.storage.rows
    cdef int32_t* new_positions = packet.candidate_positions + old_count * LANES
    cdef uint32_t row_mask = 0  # the rows that pass in any lane; the highest bit is the first row
    for start from 0 <= start < LEAF_SIZE by _PACKET_UNROLL:
        for i in range(_PACKET_UNROLL):
            sums[i] = f_load(offsets + dims * LANES)
        for j in range(dims):
            offset = f_load(offsets + j * LANES)
            for i in range(_PACKET_UNROLL):
                sums[i] = f_accumulate(sums[i], f_sub(offset, f_broadcast(points[j * LEAF_SIZE + start + i])), is_l2)
        for i in range(_PACKET_UNROLL):
            f_store(bounds + (start + i) * LANES, sums[i])
            row_mask += row_mask + (f_le(sums[i], thresholds) != 0)
    packet.context.scanned_count += LEAF_SIZE * LANES
    row_mask &= ~make_prefix_mask(LEAF_SIZE - metadata.row_count)
    if packet.context.has_conditions:
        row_mask = _apply_packet_conditions(packet, first_position, row_mask, bounds)
    if not row_mask:
        return

    prefetch(packet.storage.row_ids + first_position)
    prefetch(packet.storage.row_ids + first_position + LEAF_SIZE - 1)
    while row_mask:
        i = LEAF_SIZE - 1 - find_lowest_bit(row_mask)
        row_mask &= row_mask - 1
        i_store(keys + new_count * LANES, _make_packet_keys(f_load(bounds + i * LANES), old_count + new_count))
        i_store(new_positions + new_count * LANES, i_broadcast(first_position + i))
        prefetch(get_row_pointer(&rows, first_position + i))
        new_count += 1
    _add_pending_keys(packet, new_count)


cdef void _scan_leaf_with_packet(_TreePacket* packet, Py_ssize_t leaf) noexcept nogil:
    if packet.tree.is_l2:
        _filter_leaf_with_packet(packet, leaf, True)
    else:
        _filter_leaf_with_packet(packet, leaf, False)


cdef inline Py_ssize_t _filter_leaf_pairs(_TreePacket* packet, float* bounds, bint is_l2) noexcept nogil:
    """Keep the pairs that have a row within the threshold, write LEAF_SIZE bounds for each, and return their count."""
    cdef Py_ssize_t i, j, v, kept_count = 0, dims = packet.tree.dims
    cdef const float* leaf_coordinates = packet.tree.leaf_coordinates
    cdef const float* local_offsets = _get_local_offsets(packet)
    cdef const float* offsets
    cdef const float* points
    cdef f32v sums[_MAX_LEAF_VECTORS]
    cdef f32v offset, min_bounds
    cdef uint32_t pair
    for i in range(packet.leaf_pair_count):
        pair = packet.leaf_pairs[i]
        points = leaf_coordinates + pair // LANES * dims * LEAF_SIZE
        offsets = local_offsets + pair % LANES
        for v in range(LEAF_SIZE // LANES):
            sums[v] = f_broadcast(offsets[dims * LANES])
        for j in range(dims):
            offset = f_broadcast(offsets[j * LANES])
            for v in range(LEAF_SIZE // LANES):
                sums[v] = f_accumulate(sums[v], f_sub(offset, f_load(points + j * LEAF_SIZE + v * LANES)), is_l2)
        min_bounds = sums[0]
        for v in range(1, LEAF_SIZE // LANES):
            min_bounds = f_min(min_bounds, sums[v])
        for v in range(LEAF_SIZE // LANES):
            f_store(bounds + kept_count * LEAF_SIZE + v * LANES, sums[v])
        packet.leaf_pairs[kept_count] = pair
        kept_count += f_le(min_bounds, f_broadcast(packet.thresholds[pair % LANES])) != 0
    return kept_count


cdef inline _LeafMetadata _load_leaf_pair(
    const _TreePacket* packet, Py_ssize_t pair_index, const float* bounds, f32v* leaf_bounds, uint32_t* masks
) noexcept nogil:
    """Load the bounds of a kept pair, mask the rows within its query's threshold, and return its leaf's metadata."""
    cdef uint32_t pair = packet.leaf_pairs[pair_index]
    cdef _LeafMetadata metadata = packet.tree.leaf_metadata[pair // LANES]
    cdef Py_ssize_t v
    for v in range(LEAF_SIZE // LANES):
        leaf_bounds[v] = f_load(bounds + pair_index * LEAF_SIZE + v * LANES)
    _mask_leaf_rows(leaf_bounds, packet.thresholds[pair % LANES], metadata.row_count, masks)
    return metadata


cdef inline void _add_pair_keys(_TreePacket* packet, const float* bounds, Py_ssize_t pair_count) noexcept nogil:
    """Add each row within its query's threshold to the keys of that lane."""
    # The passing rows of all pairs are listed first, so that the loop which moves them to their lanes has no branch.
    cdef uint32_t bound_indices[_MAX_LEAF_PAIRS * LEAF_SIZE]
    cdef uint32_t rounded_bounds[_MAX_LEAF_PAIRS * LEAF_SIZE]
    cdef int32_t position_offsets[_MAX_LEAF_PAIRS]  # a row's storage position minus the index of its bound
    cdef int32_t target_offsets[_MAX_LEAF_PAIRS]  # the index of its key, minus LANES times its index in the list
    cdef int32_t lane_counts[LANES]
    cdef f32v leaf_bounds[_MAX_LEAF_VECTORS]
    cdef uint32_t masks[_MAX_LEAF_VECTORS]
    cdef _LeafMetadata metadata
    cdef Py_ssize_t i, v, lane, pair_index, first_row, row_count = 0
    cdef uint32_t bound_index
    cdef int32_t max_count = 0
    i_store(lane_counts, i_broadcast(0))
    for i in range(pair_count):
        metadata = _load_leaf_pair(packet, i, bounds, leaf_bounds, masks)
        lane = packet.leaf_pairs[i] % LANES
        if packet.context.has_conditions:
            for v in range(LEAF_SIZE // LANES):
                masks[v] = select_allowed_lanes(packet.states + lane, metadata.first_position + v * LANES, masks[v])
        prefetch(packet.storage.row_ids + metadata.first_position)
        prefetch(packet.storage.row_ids + metadata.first_position + LEAF_SIZE - 1)
        first_row = row_count
        for v in range(LEAF_SIZE // LANES):
            bound_index = i * LEAF_SIZE + v * LANES
            i_compress_store(bound_indices + row_count, i_add(i_load(LANE_INDICES), i_broadcast(bound_index)), masks[v])
            i_store(rounded_bounds + bound_index, _make_packet_keys(leaf_bounds[v], 0))
            row_count += count_bits(masks[v])
        position_offsets[i] = metadata.first_position - i * LEAF_SIZE
        target_offsets[i] = (packet.candidate_count + lane_counts[lane] - first_row) * LANES + lane
        lane_counts[lane] += row_count - first_row
        max_count = max(max_count, lane_counts[lane])
    if not max_count:
        return

    cdef float* new_keys = packet.pending_keys + packet.pending_count * LANES
    cdef int32_t* positions = packet.candidate_positions
    cdef Matrix rows = packet.storage.rows
    cdef size_t target, first_target = packet.candidate_count * LANES
    cdef Py_ssize_t position
    for i in range(max_count):
        f_store(new_keys + i * LANES, f_broadcast(INFINITY))
    for i in range(row_count):
        bound_index = bound_indices[i]
        pair_index = bound_index // LEAF_SIZE
        position = position_offsets[pair_index] + <Py_ssize_t>bound_index
        target = target_offsets[pair_index] + i * LANES
        new_keys[target - first_target] = bits_to_float(rounded_bounds[bound_index] + target // LANES)
        positions[target] = position
        prefetch(get_row_pointer(&rows, position))
    _add_pending_keys(packet, max_count)


cdef inline int _append_pair_candidates(_TreePacket* packet, const float* bounds, Py_ssize_t count) except -1 nogil:
    """In a search by radius alone, append each row within its query's threshold to the candidates of that query."""
    cdef const float* negated_errors = _get_local_offsets(packet) + packet.tree.dims * LANES
    cdef f32v leaf_bounds[_MAX_LEAF_VECTORS]
    cdef uint32_t masks[_MAX_LEAF_VECTORS]
    cdef _LeafMetadata metadata
    cdef QueryState* state
    cdef Py_ssize_t i, lane
    for i in range(count):
        metadata = _load_leaf_pair(packet, i, bounds, leaf_bounds, masks)
        lane = packet.leaf_pairs[i] % LANES
        state = packet.states + lane
        _append_leaf_rows(
            state, metadata.first_position, leaf_bounds, masks, packet.interior_thresholds[lane], -negated_errors[lane]
        )
        if state.candidate_count >= packet.context.candidate_capacity:
            refine_best_candidates(state)
            packet.thresholds[lane] = state.threshold  # it falls if the query was abandoned
    return 0


cdef int _scan_leaf_pairs(_TreePacket* packet) except -1 nogil:
    """Filter and remove all of `leaf_pairs`."""
    cdef float bounds[_MAX_LEAF_PAIRS * LEAF_SIZE]
    cdef Py_ssize_t kept_count, row_count = packet.leaf_pair_count * LEAF_SIZE
    if packet.tree.is_l2:
        kept_count = _filter_leaf_pairs(packet, bounds, True)
    else:
        kept_count = _filter_leaf_pairs(packet, bounds, False)
    packet.leaf_pair_count = 0
    packet.context.scanned_count += row_count
    if not packet.effective_k:
        _append_pair_candidates(packet, bounds, kept_count)
    elif not _has_overflowed(packet):
        _add_pair_keys(packet, bounds, kept_count)
    return record_work(packet.context, row_count * (packet.tree.dims + 4) // 8)


cdef inline int _add_leaf_pairs(_TreePacket* packet, Py_ssize_t leaf, uint32_t lane_mask) except -1 nogil:
    """Queue a leaf of `current_frame` for the queries in `lane_mask`."""
    cdef i32v pairs = i_add(i_load(LANE_INDICES), i_broadcast(leaf * LANES))
    i_compress_store(packet.leaf_pairs + packet.leaf_pair_count, pairs, lane_mask)
    packet.leaf_pair_count += count_bits(lane_mask)
    return _scan_leaf_pairs(packet) if packet.leaf_pair_count >= _LEAF_PAIR_BATCH_SIZE else 0
