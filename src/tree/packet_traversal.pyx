# Packet traversal of a KD-tree, as in ray tracing (Wald et al., 2001): LANES nearby queries descend together, one in
# each SIMD lane. A single-query traversal waits for the result of each step. Here the steps are shared, and each leaf
# is read from memory once for all queries.
#
# The bounds and their proofs are those of traversal.pyx. A query with too many near-ties for its k-th neighbor is
# finished by a single-query traversal.

cdef enum:
    _LOOSE_CANDIDATES_PER_NEIGHBOR = 3  # until a packet has this many candidates, most rows of a leaf pass its filter
    _MAX_SCATTERED_K = 48  # up to this k, a packet is no slower even if each query is in another leaf


cdef inline uint32_t _compute_packet_box_bounds(
    _TreePacket* packet, Py_ssize_t node_index, float* bounds, bint is_l2
) noexcept nogil:
    """Write a vector of lower bounds for each child, and return the mask of the children that pass in any lane."""
    cdef const _TreeNode* node = packet.tree.nodes + node_index
    cdef Py_ssize_t start, i, j, dims = packet.tree.dims, child_count = node.child_count
    cdef const float* boxes = _get_child_volumes(packet.tree, node_index)
    cdef const float* offsets = _enter_packet_frame(packet, node.frame, is_l2)
    cdef f32v sums[_PACKET_UNROLL]
    cdef f32v offset, nearest
    cdef uint32_t child_mask = 0
    for start from 0 <= start < child_count by _PACKET_UNROLL:
        for i in range(_PACKET_UNROLL):
            sums[i] = f_load(offsets + dims * LANES)
        for j in range(dims):
            offset = f_load(offsets + j * LANES)
            for i in range(_PACKET_UNROLL):
                nearest = f_max(offset, f_broadcast(boxes[j * FANOUT + start + i]))
                nearest = f_min(nearest, f_broadcast(boxes[(dims + j) * FANOUT + start + i]))
                sums[i] = f_accumulate(sums[i], f_sub(nearest, offset), is_l2)
        for i in range(_PACKET_UNROLL):
            f_store(bounds + (start + i) * LANES, sums[i])
            child_mask |= (f_le(sums[i], f_load(packet.thresholds)) != 0) << (start + i)
    return child_mask & make_prefix_mask(child_count)


cdef inline Py_ssize_t _sort_children(uint32_t child_mask, const float* bounds, uint32_t* children) noexcept nogil:
    """List the children in `child_mask` in order of their mean bound over the lanes, and return their count."""
    cdef uint32_t keys[FANOUT + 2 * MAX_LANES]
    cdef uint32_t ranks[FANOUT + 2 * MAX_LANES]
    cdef Py_ssize_t i, child, count = 0
    cdef float bound_sum
    while child_mask:
        child = find_lowest_bit(child_mask)
        child_mask &= child_mask - 1
        bound_sum = f_reduce_add(f_load(bounds + child * LANES))
        keys[count] = (float_to_bits(bound_sum) & _get_key_bound_mask(FANOUT)) | child
        children[count] = child
        count += 1
    if count > 2:  # two children are not worth sorting
        compute_key_ranks(keys, count, ranks)
        for i in range(count):
            children[ranks[i]] = keys[i] % FANOUT
    return count


cdef inline int _visit_leaf_with_packet(
    _TreePacket* packet, Py_ssize_t leaf, const float* bounds, int max_pair_count
) except -1 nogil:
    """Filter a leaf for all lanes if more than `max_pair_count` queries need it, and else by leaf pairs."""
    cdef uint32_t lane_mask = f_le(f_load(bounds), f_load(packet.thresholds))
    if count_bits(lane_mask) <= max_pair_count:
        return _add_leaf_pairs(packet, leaf, lane_mask)
    if not _has_overflowed(packet):
        _scan_leaf_with_packet(packet, leaf)
    return 0


cdef inline int _visit_leaves_with_packet(
    _TreePacket* packet, Py_ssize_t first_leaf, uint32_t child_mask, const float* bounds
) except -1 nogil:
    cdef uint32_t children[FANOUT]
    cdef uint32_t scanned_child
    cdef Py_ssize_t i, child
    cdef int max_pair_count = 3 * LANES // 4 if packet.effective_k else LANES
    for i in range(packet.assigned_leaf_count):  # skip the leaves that were scanned first, without a branch
        scanned_child = packet.assigned_leaves[i] - first_leaf
        child_mask &= ~(<uint32_t>(scanned_child < FANOUT) << (scanned_child % FANOUT))
    # While the thresholds are loose, the order matters, and inserting a row costs least if all lanes do so at once.
    if packet.candidate_count < _LOOSE_CANDIDATES_PER_NEIGHBOR * packet.effective_k:
        for i in range(_sort_children(child_mask, bounds, children)):
            _visit_leaf_with_packet(packet, first_leaf + children[i], bounds + children[i] * LANES, LANES // 2)
        return 0
    while child_mask:
        child = find_lowest_bit(child_mask)
        child_mask &= child_mask - 1
        _visit_leaf_with_packet(packet, first_leaf + child, bounds + child * LANES, max_pair_count)
    return 0


cdef int _visit_node_with_packet(_TreePacket* packet, Py_ssize_t node_index) except -1 nogil:
    cdef const _TreeNode* node = packet.tree.nodes + node_index
    cdef float bounds[FANOUT * LANES]
    cdef uint32_t children[FANOUT]
    cdef uint32_t child_mask
    cdef Py_ssize_t i
    if packet.tree.is_l2:
        child_mask = _compute_packet_box_bounds(packet, node_index, bounds, True)
    else:
        child_mask = _compute_packet_box_bounds(packet, node_index, bounds, False)
    packet.context.node_bound_count += FANOUT * LANES
    if node.has_leaf_children:
        _visit_leaves_with_packet(packet, node.first_child, child_mask, bounds)
    else:
        for i in range(_sort_children(child_mask, bounds, children)):
            if f_le(f_load(bounds + children[i] * LANES), f_load(packet.thresholds)) and not _has_overflowed(packet):
                _visit_node_with_packet(packet, node.first_child + children[i])
    if node_index == node.frame and packet.leaf_pair_count:  # a partition's root: the next leaf has another frame
        _scan_leaf_pairs(packet)
    return 0


cdef inline bint _are_queries_nearby(const QueryState* states, Py_ssize_t count) noexcept nogil:
    """Each leaf that contains a query adds about k candidates, and each of those is inserted in every lane."""
    if states.assigned_partition < 0:  # a self-query by radius takes the rows in storage order
        return states.context.effective_k == 0 and states.collector.row_filter.excluded_row_id >= 0
    cdef Py_ssize_t leaf_span = states[count - 1].assigned_partition - states.assigned_partition
    return min(leaf_span, <Py_ssize_t>LANES) * states.context.effective_k <= _MAX_SCATTERED_K * LANES


cdef bint _try_load_packet(_TreePacket* packet, QueryState* states, Py_ssize_t count) noexcept nogil:
    """Load the queries, and return whether they are suitable for a packet. Unused lanes repeat the last query."""
    cdef const _TreeData* tree = packet.tree
    cdef const QueryState* state
    cdef Py_ssize_t lane, j, leaf_count = 0, previous_leaf = -1, effective_k = states.context.effective_k
    cdef bint is_suitable = True
    if 2 * count <= LANES or effective_k > _MAX_PACKET_K or not _are_queries_nearby(states, count):
        return False
    if tree.is_forest and _get_search_root(tree, states) != _get_search_root(tree, states + count - 1):
        return False
    packet.context = states.context
    packet.effective_k = effective_k
    packet.states = states
    packet.query_count = count
    if states.context.has_conditions:
        packet.shares_conditions = True
        for lane in range(1, count):
            state = states + lane
            packet.shares_conditions &= have_same_conditions(&states.collector.row_filter, &state.collector.row_filter)
    for lane in range(LANES):
        state = states + min(lane, count - 1)
        is_suitable &= state.preserves_order & (state.assigned_partition >= previous_leaf)
        packet.thresholds[lane] = state.threshold if lane < count else -INFINITY
        packet.query_errors[lane] = (
            2 * get_query_error(state, tree.is_l2) + get_max_residual_distance(state, tree.max_residual_norm)
        )
        for j in range(tree.dims):
            packet.coordinates[j * LANES + lane] = state.coordinates[j]
        packet.assigned_leaves[leaf_count] = state.assigned_partition
        leaf_count += state.assigned_partition != previous_leaf
        previous_leaf = state.assigned_partition
    packet.assigned_leaf_count = leaf_count if effective_k else 0  # a radius needs no initial threshold
    return is_suitable


cdef int _traverse_with_packet(_TreePacket* packet, uint32_t* unfinished_mask) except -1 nogil:
    """Collect the candidates of the loaded queries. Write the mask of those that need a single-query traversal."""
    cdef const _TreeData* tree = packet.tree
    cdef Py_ssize_t i
    packet.candidate_count = packet.pending_count = packet.leaf_pair_count = 0
    packet.current_frame = -1
    f_store(packet.total_errors, f_broadcast(0))
    if packet.effective_k:
        _reset_packet_keys(packet)
    else:
        for i in range(packet.query_count):
            packet.interior_thresholds[i] = _get_tree_interior_threshold(tree, packet.states + i)
    for i in range(packet.assigned_leaf_count):
        _scan_leaf_with_packet(packet, packet.assigned_leaves[i])
    if tree.partition_count > 1:
        _compute_packet_offsets(packet, tree.partition_count, packet.frame_offsets, tree.is_l2)
    _visit_node_with_packet(packet, _get_search_root(tree, packet.states))
    unfinished_mask[0] = _finish_packet_keys(packet) if packet.effective_k else 0
    return 0
