# KD-tree search with float64 bounds, for a query so far from the rows that float32 cannot rank them. It bounds only the
# boxes, and refines every row of a leaf that it cannot prune.

cdef inline bint _supports_float64_traversal(const _TreeData* tree, FilterSpace space) noexcept nogil:
    return is_linear(&space.embedding) and not (space.has_projection or tree.has_ball_bounds)


cdef void _compute_float64_box_bounds(
    const _TreeData* tree, const QueryState* state, Py_ssize_t node_index, double* bounds
) noexcept nogil:
    cdef const float* boxes = _get_child_volumes(tree, node_index)
    cdef const double* origin = _get_frame_origin(tree, tree.nodes[node_index].frame)
    cdef f64v low, high, offset, difference, total
    cdef f64v row_error_ratio = d_broadcast(2.0 ** -22), zero = d_broadcast(0)
    cdef Py_ssize_t child, j
    cdef double embedding_error
    for child from 0 <= child < FANOUT by D_LANES:
        total = zero
        for j in range(tree.dims):
            # The box is widened by the rounding of its rows to float32, and the query by that of its embedding.
            embedding_error = (fabs(state.coordinates[j]) + fabs(origin[j])) * 2.0 ** -50 + UNDERFLOW_MARGIN
            offset = d_broadcast(state.coordinates[j] - origin[j])
            low = d_load_floats(boxes + j * FANOUT + child)
            high = d_load_floats(boxes + (tree.dims + j) * FANOUT + child)
            low = d_sub(low, d_mul(d_abs(low), row_error_ratio))
            high = d_add(high, d_mul(d_abs(high), row_error_ratio))
            difference = d_max(d_sub(low, offset), d_sub(offset, high))
            difference = d_max(d_sub(difference, d_broadcast(embedding_error)), zero)
            total = d_add(total, d_mul(difference, difference) if tree.is_l2 else difference)
        d_store(bounds + child, total)


cdef int _refine_leaf(const _TreeData* tree, QueryState* state, Py_ssize_t leaf) except -1 nogil:
    cdef _LeafMetadata metadata = tree.leaf_metadata[leaf]
    cdef int32_t* positions = state.context.selected_positions
    cdef Py_ssize_t i
    for i in range(metadata.row_count):
        positions[i] = metadata.first_position + i
    state.context.scanned_count += LEAF_SIZE
    refine_candidates(state, positions, metadata.row_count)
    prune_with_collector(state)
    return 0


cdef int _visit_node_in_float64(const _TreeData* tree, QueryState* state, Py_ssize_t node_index) except -1 nogil:
    """Add the neighbors below a node to the collector, nearest child first. The query must have no NaN."""
    cdef const _TreeNode* node = tree.nodes + node_index
    cdef double bounds[FANOUT]
    cdef Py_ssize_t i, child
    _compute_float64_box_bounds(tree, state, node_index, bounds)
    state.context.node_bound_count += FANOUT
    while True:
        child = 0
        for i in range(1, node.child_count):
            if bounds[i] < bounds[child]:
                child = i
        if bounds[child] == INFINITY or bounds[child] > get_float64_threshold(state):
            return 0
        bounds[child] = INFINITY  # coordinates are clamped, so only a visited child has this bound
        if node.has_leaf_children:
            _refine_leaf(tree, state, node.first_child + child)
        else:
            _visit_node_in_float64(tree, state, node.first_child + child)
