# Bottom-up tree construction: first the leaves, then the bounding volumes of each level from those of the level below.
# A `volume` points to one child's entry in its parent's column-major array, so its values are FANOUT apart.

cdef inline void _compute_bounding_box(
    const _TreeData* tree, const float* lows, const float* highs, Py_ssize_t count, float* volume
) noexcept nogil:
    """Enclose `count` boxes, or points if `lows` and `highs` are the same array."""
    cdef Py_ssize_t j, i
    cdef f32v minimum, maximum
    for j in range(tree.dims):
        minimum = f_load(lows + j * count)
        maximum = f_load(highs + j * count)
        for i from LANES <= i < count by LANES:
            minimum = f_min(minimum, f_load(lows + j * count + i))
            maximum = f_max(maximum, f_load(highs + j * count + i))
        volume[j * FANOUT] = f_reduce_min(minimum)
        volume[(tree.dims + j) * FANOUT] = f_reduce_max(maximum)


cdef void _compute_bounding_ball(
    const _TreeData* tree, const float* centers, const float* radii, Py_ssize_t count, float* volume
) noexcept nogil:
    """Enclose `count` balls, or points if `radii` is NULL, in a ball around their mean. Its radius is rounded up."""
    cdef float reduced_distances[LEAF_SIZE]
    cdef Py_ssize_t j, i
    cdef f32v total, difference
    cdef double distance, radius = 0
    memset(reduced_distances, 0, sizeof(reduced_distances))
    for j in range(tree.dims):
        total = f_broadcast(0)
        for i from 0 <= i < count by LANES:
            total = f_add(total, f_load(centers + j * count + i))
        volume[j * FANOUT] = f_reduce_add(total) / count
        for i from 0 <= i < count by LANES:
            difference = f_sub(f_load(centers + j * count + i), f_broadcast(volume[j * FANOUT]))
            f_store(reduced_distances + i, f_accumulate(f_load(reduced_distances + i), difference, tree.is_l2))
    for i in range(count):
        distance = sqrt(<double>reduced_distances[i] + UNDERFLOW_MARGIN) if tree.is_l2 else reduced_distances[i]
        if radii != NULL:
            distance += radii[i]
        radius = max(radius, distance)
    volume[tree.dims * FANOUT] = <float>(radius * tree.relative_tolerance_factor)


cdef inline double _bound_translation_error(float offset, double origin) noexcept nogil:
    # Both roundings, to the partition's frame and from it to the top frame, are below 2**-23 (|offset| + |origin|).
    return (fabs(offset) + fabs(origin)) * 2.0 ** -22


cdef void _translate_to_top_frame(const _TreeData* tree, const double* origin, float* volume) noexcept nogil:
    """Add a partition's origin to a bounding volume, and widen the volume by the rounding error."""
    cdef Py_ssize_t j
    cdef float* upper = volume + tree.dims * FANOUT  # a box's high corner, or a ball's radius
    cdef float low, high, center
    cdef double total_error = 0
    if tree.has_ball_bounds:
        for j in range(tree.dims):
            center = volume[j * FANOUT]
            total_error += _bound_translation_error(center, origin[j])
            volume[j * FANOUT] = <float>(center + origin[j])
        upper[0] = <float>(upper[0] * tree.relative_tolerance_factor + total_error)
    else:
        for j in range(tree.dims):
            low = volume[j * FANOUT]
            high = upper[j * FANOUT]
            volume[j * FANOUT] = <float>(low + origin[j] - _bound_translation_error(low, origin[j]))
            upper[j * FANOUT] = <float>(high + origin[j] + _bound_translation_error(high, origin[j]))


cdef inline void _compute_leaf_volume(const _TreeData* tree, Py_ssize_t leaf, float* volume) noexcept nogil:
    cdef const float* points = _get_leaf_coordinates(tree, leaf)
    if tree.has_ball_bounds:
        _compute_bounding_ball(tree, points, NULL, LEAF_SIZE, volume)
    else:
        _compute_bounding_box(tree, points, points, LEAF_SIZE, volume)


cdef inline void _compute_node_volume(
    const _TreeData* tree, Py_ssize_t node_index, Py_ssize_t parent_frame, float* volume
) noexcept nogil:
    cdef const float* child_volumes = _get_child_volumes(tree, node_index)
    cdef Py_ssize_t frame = tree.nodes[node_index].frame
    if tree.has_ball_bounds:
        _compute_bounding_ball(tree, child_volumes, child_volumes + tree.dims * FANOUT, FANOUT, volume)
    else:
        _compute_bounding_box(tree, child_volumes, child_volumes + tree.dims * FANOUT, FANOUT, volume)
    if frame != parent_frame:
        _translate_to_top_frame(tree, _get_frame_origin(tree, frame), volume)


cdef void _compute_child_volumes(const _TreeData* tree, Py_ssize_t node_index) noexcept nogil:
    cdef const _TreeNode* node = tree.nodes + node_index
    cdef float* volumes = _get_child_volumes(tree, node_index)
    cdef Py_ssize_t i, j, value_count = tree.dims + 1 if tree.has_ball_bounds else 2 * tree.dims
    for i in range(node.child_count):
        if node.has_leaf_children:
            _compute_leaf_volume(tree, node.first_child + i, volumes + i)
        else:
            _compute_node_volume(tree, node.first_child + i, node.frame, volumes + i)
    for i in range(node.child_count, FANOUT):
        for j in range(value_count):
            volumes[j * FANOUT + i] = volumes[j * FANOUT]


cdef void _build_parent_levels(
    _TreeData* tree, _TreeNode level, Py_ssize_t first_free_node, Py_ssize_t root
) noexcept nogil:
    """Build the nodes above the children of `level`, of which there may be any number, up to the node `root`.

    The nodes in between get consecutive indices from `first_free_node`.
    """
    cdef Py_ssize_t i, node_index, child_count, parent_count = ceil_div(level.child_count, FANOUT)
    for i in range(parent_count):
        node_index = root if parent_count == 1 else first_free_node + i
        child_count = min(level.child_count - i * FANOUT, <Py_ssize_t>FANOUT)
        tree.nodes[node_index] = _TreeNode(
            level.first_child + i * FANOUT, child_count, level.frame, level.has_leaf_children
        )
        _compute_child_volumes(tree, node_index)
    if parent_count > 1:
        level = _TreeNode(first_free_node, parent_count, level.frame, False)
        _build_parent_levels(tree, level, first_free_node + parent_count, root)


cdef void _fill_build_buffer(
    BuildBuffer* buffer, EmbeddedRowReader* reader, const int32_t* row_ids, float* temp_row
) noexcept nogil:
    """Embed the rows, and store their float32 offsets from `buffer.origin`."""
    cdef Py_ssize_t i, prefetch_row_id, prefetch_distance = get_prefetch_distance(&reader.rows)
    cdef const double* origin = buffer.origin
    cdef const double* coordinates
    for i in range(buffer.row_count):
        prefetch_row_id = row_ids[min(i + prefetch_distance, buffer.row_count - 1)]
        coordinates = read_embedded_row(reader, row_ids[i], prefetch_row_id)
        to_float32_offsets(coordinates, origin, buffer.dims, temp_row)
        set_build_row(buffer, i, temp_row, row_ids[i])


cdef void _write_leaves(
    const _TreeData* tree, const BuildBuffer* buffer, _TreeNode leaf_level, Py_ssize_t first_position
) noexcept nogil:
    """Copy a partition's rows, which are in leaf order, to the children of `leaf_level`."""
    cdef Py_ssize_t i, j, leaf, row_count, leaf_count = leaf_level.child_count
    cdef float* column
    for j in range(buffer.dims):  # pad the last leaf with its first row
        column = buffer.columns + j * buffer.stride
        for i in range(buffer.row_count, leaf_count * LEAF_SIZE):
            column[i] = column[(leaf_count - 1) * LEAF_SIZE]
    for i in range(leaf_count):
        leaf = leaf_level.first_child + i
        row_count = min(buffer.row_count - i * LEAF_SIZE, <Py_ssize_t>LEAF_SIZE)
        tree.leaf_metadata[leaf] = _LeafMetadata(first_position + i * LEAF_SIZE, row_count, leaf_level.frame)
        for j in range(buffer.dims):
            column = buffer.columns + j * buffer.stride
            memcpy(_get_leaf_coordinates(tree, leaf) + j * LEAF_SIZE, column + i * LEAF_SIZE, LEAF_SIZE * sizeof(float))
