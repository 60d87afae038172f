# The memory layout of a tree with up to FANOUT children for each node (a wide bounding volume hierarchy). A node holds
# its children's bounding volumes in column-major order, so that a few vector operations bound them all:
#
#   box    [low 0 x FANOUT] ... [low dims-1 x FANOUT] [high 0 x FANOUT] ... [high dims-1 x FANOUT]
#   ball   [center 0 x FANOUT] ... [center dims-1 x FANOUT] [radius x FANOUT]
#   leaf   [coordinate 0 x LEAF_SIZE] ... [coordinate dims-1 x LEAF_SIZE]
#
# Unused entries repeat the first. Values are float32 offsets from the float64 origin of a local frame. Each partition,
# a subtree of a few thousand rows, has its own frame, so that tight clusters far from the center keep their precision.
# The nodes above the partitions use the top frame, whose index is `partition_count` and whose origin is 0.

cdef struct _TreeNode:
    int32_t first_child, child_count
    int32_t frame
    bint has_leaf_children

cdef struct _LeafMetadata:
    int32_t first_position, row_count, frame

cdef struct _TreeData:
    _TreeNode* nodes  # node p is the root of partition p
    float* bounding_volumes
    float* leaf_coordinates
    _LeafMetadata* leaf_metadata
    double* frame_origins
    Py_ssize_t dims, partition_count, root
    bint is_forest  # each query searches only the partition of its assigned leaf
    bint has_ball_bounds, is_l2
    double relative_tolerance_factor
    float max_residual_norm  # over all rows; 0 without a projection


cdef inline float* _get_child_volumes(const _TreeData* tree, Py_ssize_t node_index) noexcept nogil:
    return tree.bounding_volumes + node_index * 2 * tree.dims * FANOUT


cdef inline float* _get_leaf_coordinates(const _TreeData* tree, Py_ssize_t leaf) noexcept nogil:
    return tree.leaf_coordinates + leaf * tree.dims * LEAF_SIZE


cdef inline double* _get_frame_origin(const _TreeData* tree, Py_ssize_t frame) noexcept nogil:
    return tree.frame_origins + frame * round_up_to_lanes(tree.dims)


cdef inline Py_ssize_t _get_search_root(const _TreeData* tree, const QueryState* state) noexcept nogil:
    return tree.leaf_metadata[state.assigned_partition].frame if tree.is_forest else tree.root


cdef Py_ssize_t _count_inner_nodes(Py_ssize_t child_count) noexcept nogil:
    """Return the number of nodes between `child_count` children and their root, excluding both."""
    if child_count <= FANOUT:
        return 0
    cdef Py_ssize_t parent_count = ceil_div(child_count, FANOUT)
    return parent_count + _count_inner_nodes(parent_count)
