# Per-lane top-k by sorting networks (insertion, and Batcher's bitonic merge), which need only vector min and max.
# `top_keys` is an array of `rank_count` vectors: vector i holds the i-th smallest key of each lane.

cdef enum:
    INSERT_BATCH_SIZE = 4
    BITONIC_BLOCK_SIZE = 8


cdef inline void compare_exchange(f32v* low, f32v* high) noexcept nogil:
    # Keys are not negative, so their bits have the same order. The integer maximum can run on other execution ports.
    low[0], high[0] = f_min(low[0], high[0]), f_from_bits(i_max(f_to_bits(low[0]), f_to_bits(high[0])))


cdef inline void insert_lane_keys(float* top_keys, Py_ssize_t rank_count, float* keys, Py_ssize_t count) noexcept nogil:
    """Insert `count` vectors of keys into `top_keys`. Overwrites INSERT_BATCH_SIZE - 1 vectors past `keys`."""
    cdef f32v incoming[INSERT_BATCH_SIZE]
    cdef f32v kept
    cdef Py_ssize_t start, rank, i
    for i in range(INSERT_BATCH_SIZE - 1):
        f_store(keys + (count + i) * LANES, f_broadcast(INFINITY))
    for start from 0 <= start < count by INSERT_BATCH_SIZE:
        for i in range(INSERT_BATCH_SIZE):
            incoming[i] = f_load(keys + (start + i) * LANES)
        for rank in range(rank_count):
            kept = f_load(top_keys + rank * LANES)
            for i in range(INSERT_BATCH_SIZE):
                compare_exchange(&kept, incoming + i)
            f_store(top_keys + rank * LANES, kept)


cdef inline Py_ssize_t reduce_keys_by_min(float* keys, Py_ssize_t count, Py_ssize_t bucket_count) noexcept nogil:
    """Assign vector i to bucket i % bucket_count and keep each bucket's minimum, in place. Return the new count."""
    cdef Py_ssize_t bucket, i
    cdef f32v minimum
    for bucket in range(min(bucket_count, count - bucket_count)):
        minimum = f_load(keys + bucket * LANES)
        for i from bucket + bucket_count <= i < count by bucket_count:
            minimum = f_min(minimum, f_load(keys + i * LANES))
        f_store(keys + bucket * LANES, minimum)
    return min(count, bucket_count)


cdef inline void _apply_network_stage(f32v* block, Py_ssize_t partner_mask) noexcept nogil:
    """Compare and exchange each vector i of a block with vector i ^ partner_mask."""
    cdef Py_ssize_t i
    for i in range(BITONIC_BLOCK_SIZE):
        if i < (i ^ partner_mask):
            compare_exchange(block + i, block + (i ^ partner_mask))


cdef inline void _sort_bitonic_block(f32v* block) noexcept nogil:
    """Sort a block that is a bitonic sequence in each lane."""
    _apply_network_stage(block, 4)
    _apply_network_stage(block, 2)
    _apply_network_stage(block, 1)


cdef inline void _sort_block(f32v* block) noexcept nogil:
    """Sort any block, by merging sorted runs of 1, 2 and then 4 vectors."""
    _apply_network_stage(block, 1)

    _apply_network_stage(block, 3)
    _apply_network_stage(block, 1)

    _apply_network_stage(block, 7)
    _apply_network_stage(block, 2)
    _apply_network_stage(block, 1)


cdef void merge_bitonic_block(float* top_keys, Py_ssize_t rank_count, const float* keys) noexcept nogil:
    """Like insert_lane_keys for BITONIC_BLOCK_SIZE vectors of keys, with half the comparisons.

    `top_keys` must be allocated in whole blocks.
    """
    cdef f32v incoming[BITONIC_BLOCK_SIZE]
    cdef f32v kept[BITONIC_BLOCK_SIZE]
    cdef Py_ssize_t i, start = 0
    for i in range(BITONIC_BLOCK_SIZE):
        incoming[i] = f_load(keys + i * LANES)
    _sort_block(incoming)
    while start + BITONIC_BLOCK_SIZE < rank_count:  # skip the blocks that no incoming key enters
        if f_le(incoming[0], f_load(top_keys + (start + BITONIC_BLOCK_SIZE - 1) * LANES)):
            break
        start += BITONIC_BLOCK_SIZE
    while start < rank_count:
        for i in range(BITONIC_BLOCK_SIZE):
            kept[i] = f_load(top_keys + (start + i) * LANES)
            compare_exchange(kept + i, incoming + BITONIC_BLOCK_SIZE - 1 - i)
        _sort_bitonic_block(kept)
        _sort_bitonic_block(incoming)
        for i in range(BITONIC_BLOCK_SIZE):
            f_store(top_keys + (start + i) * LANES, kept[i])
        start += BITONIC_BLOCK_SIZE
