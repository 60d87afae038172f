# The KD-tree (Bentley, 1975) or ball tree (Omohundro, 1989), for embeddings of low dimension or with clusters.

cdef enum:
    _CENTER_SAMPLE_SIZE = 16  # rows that determine the origin of a partition's frame
    _MAX_PREFETCH_CANDIDATES = 32
    _PROJECTED_GROUP_SIZE = 64  # queries; those that a projection fails share the row conversions of the masked scan
    _MIN_THRESHOLD_TO_RESIDUAL_RATIO = 16
    _OVERFLOW_BACKOFF = 64  # groups; a packet that overflows is wasted, and the next ones are likely to be too

cdef struct _TreeWorkspace:
    float* frame_offsets  # for single-query traversal
    _TreePacket* packet  # or NULL
    Py_ssize_t packet_backoff  # the number of groups to search without a packet before trying one again
    float last_threshold  # the final threshold of the previous group's last query


@cython.final
cdef class TreeIndex(DenseIndex):
    """A tree with one subtree for each partition. It ignores the row stripe of a search.

    `top_split_count` is the `partition_count` of the partitioner that `create_leaf_partitioner` will get.
    With `is_forest`, a query searches only the partition that holds its assigned leaf.
    """

    cdef _TreeData tree
    cdef bint uses_packets
    cdef int64_t[::1] leaf_offsets, inner_node_offsets  # of each partition
    cdef int32_t[::1] root_splits  # each partition's root in `leaf_partitioner`
    cdef KDPartitioner leaf_partitioner

    def __init__(
        self, *, space, source_rows, projected_rows, stored_rows, row_ids, partition_offsets, bint has_ball_bounds,
        bint uses_small_k_refinement, bint uses_packets, Py_ssize_t top_split_count, float max_residual_norm,
        bint is_forest=False,
    ):
        DenseIndex.__init__(
            self, space=space, source_rows=source_rows, projected_rows=projected_rows, stored_rows=stored_rows,
            row_ids=row_ids, partition_offsets=partition_offsets, has_ball_bounds=has_ball_bounds,
            uses_small_k_refinement=uses_small_k_refinement,
        )
        cdef _TreeData* tree = &self.tree
        cdef Py_ssize_t partition, row_count, leaf_count
        cdef Py_ssize_t partition_count = self.partition_offsets.shape[0] - 1, dims = self.space.dims
        self.masks_missing = True
        self.has_masked_fallback &= not is_forest
        self.max_residual_norm = max_residual_norm
        self.uses_packets = uses_packets and not has_ball_bounds

        # Node indices: the roots of the partitions, their inner nodes, the inner nodes above them, and the root.
        self.leaf_offsets = np.zeros(partition_count + 1, np.int64)
        self.inner_node_offsets = np.full(partition_count + 1, partition_count, np.int64)
        for partition in range(partition_count):
            row_count = self.partition_offsets[partition + 1] - self.partition_offsets[partition]
            leaf_count = ceil_div(row_count, LEAF_SIZE)
            self.leaf_offsets[partition + 1] = self.leaf_offsets[partition] + leaf_count
            self.inner_node_offsets[partition + 1] = self.inner_node_offsets[partition] + _count_inner_nodes(leaf_count)
        cdef Py_ssize_t node_count = self.inner_node_offsets[partition_count] + _count_inner_nodes(partition_count) + 1
        leaf_count = self.leaf_offsets[partition_count]

        cdef KDPartitioner partitioner = KDPartitioner.__new__(KDPartitioner)
        partitioner.allocate_splits(dims, leaf_count, top_split_count)
        self.leaf_partitioner = partitioner
        self.root_splits = np.empty(partition_count, np.int32)

        tree.dims = dims
        tree.partition_count = partition_count
        tree.root = node_count - 1 if partition_count > 1 else 0
        tree.is_forest = is_forest
        tree.has_ball_bounds = has_ball_bounds
        tree.is_l2 = self.space.embedding.is_l2
        tree.relative_tolerance_factor = self.relative_tolerance_factor
        tree.max_residual_norm = max_residual_norm
        tree.leaf_metadata = <_LeafMetadata*>self.buffers.allocate(leaf_count * sizeof(_LeafMetadata))
        tree.nodes = <_TreeNode*>self.buffers.allocate(node_count * sizeof(_TreeNode))
        tree.bounding_volumes = <float*>self.buffers.allocate(node_count * 2 * dims * FANOUT * sizeof(float))
        tree.leaf_coordinates = <float*>self.buffers.allocate(leaf_count * dims * LEAF_SIZE * sizeof(float))
        tree.frame_origins = self.buffers.copy_doubles(np.zeros((partition_count + 1) * round_up_to_lanes(dims)))

    def build_partition(self, Py_ssize_t partition):
        cdef _TreeData* tree = &self.tree
        cdef Py_ssize_t start = self.partition_offsets[partition]
        cdef Py_ssize_t row_count = self.partition_offsets[partition + 1] - start
        cdef Scratch scratch = Scratch()
        cdef EmbeddedRowReader reader = self.create_row_reader(scratch)
        cdef BuildBuffer buffer = create_build_buffer(row_count, tree.dims, scratch)
        cdef double* workspace = allocate_center_workspace(tree.dims, scratch)
        cdef double* origin = _get_frame_origin(tree, partition)
        cdef int32_t* row_ids = <int32_t*>self.storage.row_ids + start
        cdef _TreeNode leaf_level = _TreeNode(
            first_child=self.leaf_offsets[partition],
            child_count=ceil_div(row_count, LEAF_SIZE),
            frame=partition,
            has_leaf_children=True,
        )
        buffer.splits = self.leaf_partitioner.splits
        buffer.first_leaf = leaf_level.first_child
        buffer.total_leaf_count = self.leaf_partitioner.partition_count
        buffer.origin = origin
        with nogil:
            estimate_robust_center(&reader, row_ids, row_count, _CENTER_SAMPLE_SIZE, tree.dims, workspace, origin)
            _fill_build_buffer(&buffer, &reader, row_ids, <float*>workspace)
            self.root_splits[partition] = split_recursively(&buffer, 0, leaf_level.child_count)
            memcpy(row_ids, get_build_row_ids(&buffer), row_count * sizeof(int32_t))
            self.store_rows(start, row_count)
            _write_leaves(tree, &buffer, leaf_level, start)
            _build_parent_levels(tree, leaf_level, self.inner_node_offsets[partition], partition)
        if not reader.is_lossless:
            self.error_model.preserves_order = False

    def finish_build(self, duplicate_offsets):
        cdef Py_ssize_t partition_count = self.tree.partition_count
        cdef _TreeNode partition_level = _TreeNode(
            first_child=0, child_count=partition_count, frame=partition_count, has_leaf_children=False
        )
        if partition_count > 1:
            _build_parent_levels(&self.tree, partition_level, self.inner_node_offsets[partition_count], self.tree.root)
        DenseIndex.finish_build(self, duplicate_offsets)

    def create_leaf_partitioner(self, KDPartitioner top_partitioner, first_partitions):
        """Return a partitioner whose partitions are the leaves.

        `top_partitioner` divided the rows before the build, or is None. Its key i leads to `first_partitions[i]`.
        In a forest, the partitioner finds a row's leaf within the partition that its initial key names.
        """
        self.leaf_partitioner.root = self.root_splits[0]
        if self.tree.is_forest:
            self.leaf_partitioner.roots = self.root_splits
            self.leaf_partitioner.is_forest = True
        elif top_partitioner is not None and self.tree.partition_count > 1:
            self.leaf_partitioner.attach_top_tree(top_partitioner, np.take(self.root_splits, first_partitions))
        return self.leaf_partitioner

    cpdef Py_ssize_t get_group_size(self, Py_ssize_t k):
        return _PROJECTED_GROUP_SIZE if self.space.has_projection and k <= _PROJECTED_GROUP_SIZE else LANES

    cdef void* create_workspace(
        self, QueryState* states, Py_ssize_t group_size, RowStripe stripe, Scratch scratch
    ) except NULL:
        cdef _TreeWorkspace* workspace = <_TreeWorkspace*>scratch.allocate_zeros(sizeof(_TreeWorkspace))
        workspace.frame_offsets = <float*>scratch.allocate(2 * round_up_to_lanes(self.tree.dims) * sizeof(float))
        if self.uses_packets and group_size >= LANES:
            workspace.packet = _create_tree_packet(&self.tree, &self.storage, scratch)
        return workspace

    cdef int search_group(self, QueryState* states, Py_ssize_t count, void* workspace) except -1 nogil:
        cdef Py_ssize_t start
        for start from 0 <= start < count by LANES:
            self._search_lanes(states + start, min(count - start, <Py_ssize_t>LANES), <_TreeWorkspace*>workspace)
        return 0

    cdef inline bint _has_float64_fallback(self, const QueryState* state) noexcept nogil:
        """If the embedding preserves order, only the precision of float32 can keep the filter from pruning."""
        return (
            state.preserves_order and not state.query.has_categorical_or_nan and state.context.interior_counts == NULL
            and _supports_float64_traversal(&self.tree, self.space)
        )

    cdef inline void _limit_refinement(self, QueryState* state) noexcept nogil:
        if self._has_float64_fallback(state):
            state.collector.refinement_budget = get_min_refinement_budget(state.context)

    cdef int _search_lanes(self, QueryState* states, Py_ssize_t count, _TreeWorkspace* workspace) except -1 nogil:
        """Search for up to LANES queries, as a packet if they are suitable."""
        cdef _TreePacket* packet = workspace.packet
        cdef SearchContext* context = states.context
        cdef QueryState* state
        cdef Py_ssize_t i, j
        cdef int64_t packet_scanned_count = 0, previous_scanned_count = context.scanned_count
        cdef uint32_t unfinished_mask = make_prefix_mask(count)
        cdef float residual_distance
        if self.space.has_projection:  # upper bounds are useful only if the projection omits little of a distance
            for i in range(count):
                residual_distance = get_max_residual_distance(states + i, self.tree.max_residual_norm)
                states[i].preserves_order &= (
                    _MIN_THRESHOLD_TO_RESIDUAL_RATIO * residual_distance < workspace.last_threshold
                )

        workspace.packet_backoff -= 1
        if packet != NULL and workspace.packet_backoff < 0 and _try_load_packet(packet, states, count):
            if not context.effective_k:  # only then does a packet refine rows
                for i in range(count):
                    self._limit_refinement(states + i)
            _traverse_with_packet(packet, &unfinished_mask)
            packet_scanned_count = context.scanned_count - previous_scanned_count
            workspace.packet_backoff = _OVERFLOW_BACKOFF if _has_overflowed(packet) else 0
        record_work(context, 128 * count + packet_scanned_count * (self.tree.dims + 4) // 8)

        for i in range(count):
            state = states + i
            if (unfinished_mask >> i) & 1:
                self._limit_refinement(state)
                _traverse_tree(&self.tree, state, workspace.frame_offsets)
                # These loads complete while the rest of the group is searched.
                for j in range(min(state.candidate_count, <Py_ssize_t>_MAX_PREFETCH_CANDIDATES)):
                    prefetch(get_row_pointer(&self.storage.rows, state.positions[j]))
                    prefetch(self.storage.row_ids + state.positions[j])
            if state.collector.is_abandoned and self._has_float64_fallback(state):
                restart_query(state)
                _visit_node_in_float64(&self.tree, state, _get_search_root(&self.tree, state))
        workspace.last_threshold = states[count - 1].threshold
        return 0
