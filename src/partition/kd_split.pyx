# Recursive KD splitting along the axis of largest spread (Friedman, Bentley and Finkel, 1977), for KD-trees and ball
# trees alike. Each split is at an exact rank, so every leaf but the last is full and the depth is always logarithmic.

cdef enum:
    LEAF_SIZE = 32  # rows
    FANOUT = 16  # children of a tree node
    # The spread along an axis is estimated from a few runs of consecutive rows.
    _SPREAD_RUN_COUNT = 4
    _SPREAD_RUN_LENGTH = 16

cdef struct SplitNode:
    float value
    int32_t axis
    int32_t children[2]  # the next node for a coordinate up to `value`, and for one above it

cdef struct BuildBuffer:
    # Rows in column-major order: `dims` columns of coordinates, then one of int32 row ids.
    float* columns
    Py_ssize_t row_count, dims, stride
    float* temp_column
    uint16_t* left_masks  # for each vector of rows, the lanes that go to the left child
    # With n = `total_leaf_count`, split node i < n stands for leaf i and is its own child. Node n + i is the split
    # just before leaf i. The leaves of this buffer start at `first_leaf`.
    SplitNode* splits
    Py_ssize_t first_leaf, total_leaf_count
    const double* origin  # of the coordinates, or NULL


cdef BuildBuffer create_build_buffer(Py_ssize_t row_count, Py_ssize_t dims, Scratch scratch) except *:
    """The caller must set `splits` and `total_leaf_count`."""
    cdef Py_ssize_t stride = ceil_div(row_count, LEAF_SIZE) * LEAF_SIZE + MAX_LANES
    return BuildBuffer(
        columns=<float*>scratch.allocate(stride * (dims + 1) * sizeof(float)),
        row_count=row_count,
        dims=dims,
        stride=stride,
        temp_column=<float*>scratch.allocate(stride * sizeof(float)),
        left_masks=<uint16_t*>scratch.allocate(stride * sizeof(uint16_t) // LANES),
        splits=NULL,
        first_leaf=0,
        total_leaf_count=0,
        origin=NULL,
    )


cdef inline int32_t* get_build_row_ids(const BuildBuffer* buffer) noexcept nogil:
    return <int32_t*>buffer.columns + buffer.dims * buffer.stride


cdef inline void set_build_row(
    BuildBuffer* buffer, Py_ssize_t i, const float* coordinates, int32_t row_id
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(buffer.dims):
        buffer.columns[j * buffer.stride + i] = coordinates[j]
    get_build_row_ids(buffer)[i] = row_id


cdef Py_ssize_t _choose_split_axis(const BuildBuffer* buffer, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Return the axis with the largest mean absolute deviation in a sample of the rows."""
    # Choosing by variance measured slower: outliers dominate it, and leave thin leaves.
    cdef Py_ssize_t j, run, v, axis = 0, run_step = (count - _SPREAD_RUN_LENGTH) // (_SPREAD_RUN_COUNT - 1)
    cdef const float* column
    cdef f32v total, mean
    cdef float spread, max_spread = -1
    for j in range(buffer.dims):
        column = buffer.columns + j * buffer.stride + start
        total = f_broadcast(0)
        for run in range(_SPREAD_RUN_COUNT):
            for v in range(_SPREAD_RUN_LENGTH // LANES):
                total = f_add(total, f_load(column + run * run_step + v * LANES))
        mean = f_broadcast(f_reduce_add(total) / <float>(_SPREAD_RUN_COUNT * _SPREAD_RUN_LENGTH))
        total = f_broadcast(0)
        for run in range(_SPREAD_RUN_COUNT):
            for v in range(_SPREAD_RUN_LENGTH // LANES):
                total = f_add(total, f_abs(f_sub(f_load(column + run * run_step + v * LANES), mean)))
        spread = f_reduce_add(total)
        axis = j if spread > max_spread else axis
        max_spread = max(max_spread, spread)
    return axis


cdef float _mark_left_rows(BuildBuffer* buffer, float* keys, Py_ssize_t count, Py_ssize_t left_count) noexcept nogil:
    """Mark exactly the `left_count` smallest keys. Return the split value that best reproduces that division."""
    if count % LANES:  # only the buffer's last range can end within a vector
        f_store(keys + count, f_broadcast(INFINITY))
    cdef float cutoff = select_cutoff(keys, count, left_count, left_count)
    cdef Py_ssize_t i, excess_count = -left_count
    cdef uint32_t mask, is_tied
    for i from 0 <= i < count by LANES:
        mask = f_le(f_load(keys + i), f_broadcast(cutoff))
        buffer.left_masks[i // LANES] = mask
        excess_count += count_bits(mask)
    if excess_count == 0:
        return cutoff

    # Keys equal to the cutoff go to both sides. The split value, which is the cutoff or a float just below it, sends
    # such a key to the side that has more of them.
    cdef float split_value = cutoff - max(fabsf(cutoff) * <float>2e-7, <float>1e-37)
    if left_count - count_at_most(keys, count, split_value) > excess_count:
        split_value = cutoff
    for i in range(count - 1, -1, -1):
        is_tied = keys[i] == cutoff
        buffer.left_masks[i // LANES] ^= is_tied << (i % LANES)
        excess_count -= is_tied
        if excess_count == 0:
            break
    return split_value


cdef void _partition_marked_rows(
    BuildBuffer* buffer, Py_ssize_t start, Py_ssize_t count, Py_ssize_t left_count
) noexcept nogil:
    """Move the `left_count` marked rows to the front of the range, in every column."""
    cdef Py_ssize_t j, i, moved_count
    cdef float* column
    cdef float* right_values = buffer.temp_column
    cdef const uint16_t* left_masks = buffer.left_masks
    cdef uint32_t mask
    cdef i32v values
    for j in range(buffer.dims + 1):
        column = buffer.columns + j * buffer.stride + start
        moved_count = 0
        for i from 0 <= i < count by LANES:
            values = i_load(column + i)
            mask = left_masks[i // LANES]
            i_compress_store(column + moved_count, values, mask)
            i_compress_store(right_values + i - moved_count, values, mask ^ make_prefix_mask(LANES))
            moved_count += count_bits(mask)
        for i from 0 <= i < count - left_count by LANES:
            i_store(column + left_count + i, i_load(right_values + i))


cdef Py_ssize_t split_recursively(BuildBuffer* buffer, Py_ssize_t start_leaf, Py_ssize_t leaf_count) noexcept nogil:
    """Partition a range of the buffer's rows into `leaf_count` leaves, and return the index of its root split node.

    Splits are aligned so that each run of FANOUT**h leaves is a subtree.
    """
    cdef Py_ssize_t node = buffer.first_leaf + start_leaf
    cdef SplitNode split
    if leaf_count == 1:
        split.value = 0
        split.axis = 0
        split.children[0] = split.children[1] = node
        buffer.splits[node] = split
        return node
    cdef Py_ssize_t start = start_leaf * LEAF_SIZE
    cdef Py_ssize_t count = min(leaf_count * LEAF_SIZE, buffer.row_count - start)
    cdef Py_ssize_t subtree_leaf_count = 1
    while subtree_leaf_count * FANOUT < leaf_count:
        subtree_leaf_count *= FANOUT
    cdef Py_ssize_t left_leaf_count = ceil_div(leaf_count, subtree_leaf_count) // 2 * subtree_leaf_count
    cdef Py_ssize_t left_count = left_leaf_count * LEAF_SIZE
    cdef Py_ssize_t axis = _choose_split_axis(buffer, start, count)
    node += buffer.total_leaf_count + left_leaf_count
    split.axis = axis
    split.value = _mark_left_rows(buffer, buffer.columns + axis * buffer.stride + start, count, left_count)
    _partition_marked_rows(buffer, start, count, left_count)
    split.children[0] = split_recursively(buffer, start_leaf, left_leaf_count)
    split.children[1] = split_recursively(buffer, start_leaf + left_leaf_count, leaf_count - left_leaf_count)
    if buffer.origin != NULL:
        split.value += buffer.origin[axis]
    buffer.splits[node] = split
    return node
