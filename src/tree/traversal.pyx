# Single-query tree search: depth-first branch and bound, nearest child first (Friedman, Bentley and Finkel, 1977;
# Roussopoulos, Kelley and Vincent, 1995). Each SIMD lane holds one child of a node, or one row of a leaf.
#
#   reduced distance   As in scikit-learn: the squared Euclidean distance if `is_l2`, and else the Manhattan distance.
#   partition, frame   A subtree, and the origin from which its float32 coordinates are offsets (layout.pyx).
#   threshold          The largest lower bound that a row of the result can have (search/threshold.pyx).
#   refinement         Computing the exact distances of the candidates, which are the rows within the threshold.
#   residual           The part of a vector that a projection to fewer dimensions discards.
#   interior row       A row whose upper bound is within the radius, so that a count needs no exact distance.
#   position           A row's index in the tree's storage order.
#   conditions         The row filter's tests of a row against a query.
#   effective_k        k, plus 1 if each query is a training row that excludes itself; 0 in a search by radius alone.
#   preserves_order    Reduced distances rank the rows as the metric does, so they give upper bounds too.

cdef enum:
    _MAX_LEAF_VECTORS = 8  # LEAF_SIZE // LANES with the narrowest vectors; a node needs fewer
    _MAX_BRANCHLESS_DIMS = 4  # up to here, too many leaves have a candidate for a branch on that to be predictable

cdef struct _LocalFrame:
    float* negated_offsets  # the frame's origin minus the query
    float error  # the additive part of the error that rounding to the frame causes in a reduced distance

cdef struct _Traversal:
    const _TreeData* tree
    QueryState* state
    float* local_offsets  # holds the `negated_offsets` of the current partition's frame
    double max_frame_error  # the most by which a candidate's bound, plus its rounding margin, is too low
    double interior_threshold  # see get_interior_threshold; a projection's residual is already subtracted
    int64_t recorded_scan_count  # the context's `scanned_count` when work was last recorded
    Py_ssize_t next_update_count  # the candidate count at which to update the threshold


cdef inline uint32_t _get_key_bound_mask(uint32_t index_count) noexcept nogil:
    """Return the bits of a float32 bound that a sort key keeps: not the sign, nor the low bits that hold an index."""
    return 0x80000000U - index_count


cdef inline _LocalFrame _enter_frame(
    const _Traversal* traversal, Py_ssize_t frame_index, float* negated_offsets, bint is_l2
) noexcept nogil:
    cdef const double* origin = _get_frame_origin(traversal.tree, frame_index)
    cdef const QueryState* state = traversal.state
    cdef f32v offsets, total = f_broadcast(0)
    cdef Py_ssize_t j
    for j from 0 <= j < traversal.tree.dims by LANES:
        offsets = f_mul(f_load_offset(origin + j, state.coordinates + j), f_load(state.valid_mask + j))
        f_store(negated_offsets + j, offsets)
        total = f_accumulate(total, offsets, is_l2)
    return _LocalFrame(negated_offsets, f_reduce_add(total) * get_frame_error_ratio(is_l2))


cdef inline f32v _subtract_query(
    const float* values, Py_ssize_t axis, const float* valid_mask, _LocalFrame frame
) noexcept nogil:
    """Return a vector of `values` minus the query's coordinate on `axis`, or zeros if that coordinate is missing."""
    return f_fma(f_load(values), f_broadcast(valid_mask[axis]), f_broadcast(frame.negated_offsets[axis]))


cdef inline void _compute_point_distances(
    const float* points, Py_ssize_t count, Py_ssize_t dims, const float* valid_mask, _LocalFrame frame,
    float initial_value, bint is_l2, f32v* sums,
) noexcept nogil:
    """Write `initial_value` plus the reduced distance to each of `count` column-major points."""
    cdef Py_ssize_t j, v
    cdef f32v differences
    for v in range(count // LANES):
        sums[v] = f_broadcast(initial_value)
    for j in range(dims):
        for v in range(count // LANES):
            differences = _subtract_query(points + j * count + v * LANES, j, valid_mask, frame)
            sums[v] = f_accumulate(sums[v], differences, is_l2)


cdef inline void _compute_box_lower_bounds(
    const float* boxes, Py_ssize_t dims, const float* valid_mask, _LocalFrame frame, bint is_l2, f32v* bounds
) noexcept nogil:
    # In each coordinate, the point of a box that is nearest to the query is no farther than any row inside.
    cdef Py_ssize_t j, v
    cdef f32v low, high
    for v in range(FANOUT // LANES):
        bounds[v] = f_broadcast(-frame.error)
    for j in range(dims):
        for v in range(FANOUT // LANES):
            low = _subtract_query(boxes + j * FANOUT + v * LANES, j, valid_mask, frame)
            high = _subtract_query(boxes + (dims + j) * FANOUT + v * LANES, j, valid_mask, frame)
            bounds[v] = f_accumulate(bounds[v], f_max(low, f_min(high, f_broadcast(0))), is_l2)


cdef inline void _compute_ball_lower_bounds(
    const float* balls, Py_ssize_t dims, const float* valid_mask, _LocalFrame frame, bint is_l2, f32v* bounds
) noexcept nogil:
    # By the triangle inequality, no row inside is nearer than the center minus the radius, which was rounded up.
    cdef Py_ssize_t v
    cdef f32v center_distances, surface_distances
    _compute_point_distances(balls, FANOUT, dims, valid_mask, frame, 0, is_l2, bounds)
    for v in range(FANOUT // LANES):
        center_distances = f_sqrt(bounds[v]) if is_l2 else bounds[v]
        surface_distances = f_sub(center_distances, f_load(balls + dims * FANOUT + v * LANES))
        bounds[v] = f_accumulate(f_broadcast(-frame.error), f_max(surface_distances, f_broadcast(0)), is_l2)


cdef int _update_traversal_threshold(_Traversal* traversal) except -1 nogil:
    """Tighten the threshold, by upper bounds if possible and else by refinement, and schedule the next update."""
    cdef QueryState* state = traversal.state
    cdef SearchContext* context = state.context
    cdef Py_ssize_t next_count, effective_k = context.effective_k
    cdef float kth_bound, residual_distance = get_max_residual_distance(state, traversal.tree.max_residual_norm)
    if state.preserves_order and effective_k:
        kth_bound = select_approximate_kth(state.lower_bounds, state.candidate_count, effective_k)
        update_threshold_from_upper_bound(state, kth_bound + traversal.max_frame_error + residual_distance)
        prune_candidates(state)
        if 2 * state.candidate_count > context.candidate_capacity:
            refine_best_candidates(state)
        # Refinement may have emptied the buffer, and fewer than `effective_k` candidates give no upper bound.
        next_count = max(state.candidate_count + effective_k // 2 + 1, effective_k)
    else:
        refine_best_candidates(state)
        next_count = state.candidate_count + effective_k + 8 if effective_k else context.candidate_capacity
    traversal.next_update_count = min(next_count, context.candidate_capacity)
    return 0


cdef inline double _get_tree_interior_threshold(const _TreeData* tree, const QueryState* state) noexcept nogil:
    return get_interior_threshold(state) - get_max_residual_distance(state, tree.max_residual_norm)


cdef inline uint32_t _mask_leaf_rows(
    const f32v* bounds, float threshold, Py_ssize_t row_count, uint32_t* masks
) noexcept nogil:
    """For each vector of a leaf's bounds, write the mask of the rows within `threshold`. Return 0 if there is none."""
    cdef uint32_t combined_mask = 0, row_mask = make_prefix_mask(row_count)
    cdef Py_ssize_t v
    for v in range(LEAF_SIZE // LANES):
        masks[v] = f_le(bounds[v], f_broadcast(threshold)) & (row_mask >> (v * LANES))
        combined_mask |= masks[v]
    return combined_mask


cdef inline uint32_t _count_interior_rows(
    QueryState* state, const f32v* bounds, uint32_t* masks, float threshold
) noexcept nogil:
    """Count the rows that are provably within the radius, and clear them in `masks`. Return 0 if no row remains."""
    cdef uint32_t interior_mask, combined_mask = 0
    cdef Py_ssize_t v, count = 0
    for v in range(LEAF_SIZE // LANES):
        interior_mask = f_le(bounds[v], f_broadcast(threshold)) & masks[v]
        count += count_bits(interior_mask)
        masks[v] ^= interior_mask
        combined_mask |= masks[v]
    state.context.interior_counts[state.query_index] += count
    return combined_mask


cdef inline void _append_leaf_rows(
    QueryState* state, Py_ssize_t first_position, const f32v* bounds, uint32_t* masks, double interior_threshold,
    float frame_error,
) noexcept nogil:
    """Append the rows in `masks` to the candidates, except for interior rows and those that fail the conditions."""
    cdef Py_ssize_t v
    if interior_threshold > 0:
        if not _count_interior_rows(state, bounds, masks, <float>(interior_threshold - 2 * frame_error)):
            return
    if state.context.has_conditions:
        for v in range(LEAF_SIZE // LANES):
            masks[v] = select_allowed_lanes(state, first_position + v * LANES, masks[v])
    for v in range(LEAF_SIZE // LANES):
        append_candidates(state, bounds[v], first_position + v * LANES, masks[v])


cdef inline int _scan_leaf(_Traversal* traversal, Py_ssize_t leaf, _LocalFrame frame, bint is_l2) except -1 nogil:
    cdef const _TreeData* tree = traversal.tree
    cdef QueryState* state = traversal.state
    cdef f32v bounds[_MAX_LEAF_VECTORS]
    cdef uint32_t masks[_MAX_LEAF_VECTORS]
    cdef _LeafMetadata metadata = tree.leaf_metadata[leaf]
    _compute_point_distances(
        _get_leaf_coordinates(tree, leaf), LEAF_SIZE, tree.dims, state.valid_mask, frame, -frame.error, is_l2, bounds
    )
    state.context.scanned_count += LEAF_SIZE
    cdef uint32_t combined_mask = _mask_leaf_rows(bounds, state.threshold, metadata.row_count, masks)
    if tree.dims > _MAX_BRANCHLESS_DIMS and not combined_mask:
        return 0
    _append_leaf_rows(state, metadata.first_position, bounds, masks, traversal.interior_threshold, frame.error)
    return _update_traversal_threshold(traversal) if state.candidate_count >= traversal.next_update_count else 0


cdef inline int _visit_children(
    _Traversal* traversal, Py_ssize_t node_index, _LocalFrame frame, bint is_l2
) except -1 nogil:
    cdef const _TreeData* tree = traversal.tree
    cdef const _TreeNode* node = tree.nodes + node_index
    cdef const float* volumes = _get_child_volumes(tree, node_index)
    cdef QueryState* state = traversal.state
    cdef f32v bounds[_MAX_LEAF_VECTORS]
    cdef i32v keys[_MAX_LEAF_VECTORS]
    cdef i32v min_keys, children
    cdef float child_bounds[FANOUT]
    cdef uint32_t key, next_key = 0, pending_mask = 0
    cdef Py_ssize_t v, child
    if tree.has_ball_bounds:
        _compute_ball_lower_bounds(volumes, tree.dims, state.valid_mask, frame, is_l2, bounds)
    else:
        _compute_box_lower_bounds(volumes, tree.dims, state.valid_mask, frame, is_l2, bounds)
    state.context.node_bound_count += FANOUT

    # A key is a child's bound, rounded down, with the child's index in the low bits. Unused lanes get infinity.
    for v in range(FANOUT // LANES):
        children = i_load(LANE_INDICES + v * LANES)
        bounds[v] = f_max(bounds[v], f_broadcast(0))
        bounds[v] = f_select_le(
            i_to_float(children), f_broadcast(node.child_count - 1), bounds[v], f_broadcast(INFINITY)
        )
        keys[v] = i_add(i_and(f_to_bits(bounds[v]), i_broadcast(_get_key_bound_mask(FANOUT))), children)
    while True:
        # Find the smallest key from `next_key` on. Subtracting it wraps the visited keys around to large values.
        min_keys = i_add(keys[0], i_broadcast(-next_key))
        for v in range(1, FANOUT // LANES):
            min_keys = i_min(min_keys, i_add(keys[v], i_broadcast(-next_key)))
        key = i_reduce_min(min_keys)
        if <uint64_t>key + next_key > (float_to_bits(state.threshold) | (FANOUT - 1)):
            return 0
        key += next_key
        next_key = key + 1
        child = key % FANOUT
        if node.has_leaf_children:
            break
        _visit_node(traversal, node.first_child + child, node.frame, frame)

    # The nearest leaf goes first, and the others in index order: finding the nearest each time measured slower.
    _scan_leaf(traversal, node.first_child + child, frame, is_l2)
    for v in range(FANOUT // LANES):
        f_store(child_bounds + v * LANES, bounds[v])
        pending_mask |= f_le(bounds[v], f_broadcast(state.threshold)) << (v * LANES)
    pending_mask &= ~(1U << child)
    while pending_mask:
        child = find_lowest_bit(pending_mask)
        pending_mask &= pending_mask - 1
        if child_bounds[child] <= state.threshold:
            _scan_leaf(traversal, node.first_child + child, frame, is_l2)
    return 0


cdef inline int _record_traversal_work(_Traversal* traversal) except -1 nogil:
    """Report the approximate nanoseconds since the last call, which schedule the checks for Ctrl-C."""
    cdef SearchContext* context = traversal.state.context
    cdef int64_t row_count = context.scanned_count - traversal.recorded_scan_count
    traversal.recorded_scan_count = context.scanned_count
    return record_work(context, row_count * (traversal.tree.dims + 4) // 2)


cdef int _visit_node(
    _Traversal* traversal, Py_ssize_t node_index, Py_ssize_t parent_frame_index, _LocalFrame frame
) except -1 nogil:
    # `is_l2` is passed as a literal, so that each inlined call is specialized for one norm.
    cdef Py_ssize_t frame_index = traversal.tree.nodes[node_index].frame
    if frame_index != parent_frame_index:
        _record_traversal_work(traversal)
        if traversal.tree.is_l2:
            frame = _enter_frame(traversal, frame_index, traversal.local_offsets, True)
        else:
            frame = _enter_frame(traversal, frame_index, traversal.local_offsets, False)
        # A bound has the error subtracted, and the rounding itself may have lowered it by as much again.
        traversal.max_frame_error = max(traversal.max_frame_error, 2 * frame.error)
    if traversal.tree.is_l2:
        return _visit_children(traversal, node_index, frame, True)
    return _visit_children(traversal, node_index, frame, False)


cdef int _traverse_tree(const _TreeData* tree, QueryState* state, float* frame_offsets) except -1 nogil:
    """Collect the candidates of one query. `frame_offsets` has space for two padded rows: one for each frame level."""
    cdef SearchContext* context = state.context
    cdef _Traversal traversal = _Traversal(
        tree=tree,
        state=state,
        local_offsets=frame_offsets + round_up_to_lanes(tree.dims),
        max_frame_error=0,
        interior_threshold=_get_tree_interior_threshold(tree, state),
        recorded_scan_count=context.scanned_count,
        next_update_count=context.effective_k if context.effective_k else context.candidate_capacity,
    )
    cdef Py_ssize_t top_frame_index = tree.partition_count
    cdef _LocalFrame frame = _LocalFrame(NULL, 0)
    if tree.partition_count > 1:
        frame = _enter_frame(&traversal, top_frame_index, frame_offsets, tree.is_l2)
    _visit_node(&traversal, _get_search_root(tree, state), top_frame_index, frame)
    if state.preserves_order and should_refine_incrementally(state):
        _update_traversal_threshold(&traversal)
    return _record_traversal_work(&traversal)
