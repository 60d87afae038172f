# The micro-kernel for bit-sliced rows (bit_slicing.pyx). It counts the set bits that a query shares with every row of
# a block by carry-save adders, as in the Harley-Seal population count, and compares the counters in sliced form too.

cdef enum:
    # So many additions carry out of the register planes at most once.
    _REGISTER_PLANE_RANGE = 1 << _REGISTER_PLANE_COUNT
    _TILES_PER_LANE = _BITS_PER_LANE // TILE_ROWS


cdef inline i32v _add_two_to_plane(i32v* plane, i32v first, i32v second) noexcept nogil:
    """Full adder: return the carry."""
    plane[0] = i_xor3(first, second, plane[0])
    return i_majority(first, second, plane[0])


cdef inline i32v _add_one_to_plane(i32v* plane, i32v addend) noexcept nogil:
    """Half adder: return the carry."""
    cdef i32v carry = i_and(plane[0], addend)
    plane[0] = i_xor3(addend, i_broadcast(0), plane[0])
    return carry


cdef inline i32v _add_four_to_planes(
    i32v* planes, const uint32_t* block, const Py_ssize_t* vector_offsets
) noexcept nogil:
    """Add four vectors of `block`, and return the carry out of `planes[1]`.

    Three are summed first, so that `planes[0]` is on the dependency chain once and not twice.
    """
    cdef i32v sum_of_three = i_load(block + vector_offsets[0])
    cdef i32v first_carry = _add_two_to_plane(
        &sum_of_three, i_load(block + vector_offsets[1]), i_load(block + vector_offsets[2])
    )
    cdef i32v second_carry = _add_two_to_plane(planes, sum_of_three, i_load(block + vector_offsets[3]))
    return _add_two_to_plane(planes + 1, first_carry, second_carry)


cdef inline void _count_shared_bits(
    const uint32_t* block, Py_ssize_t dims, const Py_ssize_t* vector_offsets, Py_ssize_t set_bit_count,
    i32v* counter_planes,
) noexcept nogil:
    """Set `counter_planes` to the block's initial counters plus the vectors at `vector_offsets`."""
    cdef const uint32_t* initial_planes = block + (dims + 1) * LANES
    cdef const Py_ssize_t* eight_offsets
    cdef Py_ssize_t run_start, start, i, plane_count = _get_plane_count(dims)
    cdef i32v low_planes[_REGISTER_PLANE_COUNT]
    cdef i32v carries_of_eight[2]
    cdef i32v carry, second_carry, overflow
    for i in range(_REGISTER_PLANE_COUNT):
        low_planes[i] = i_load(initial_planes + i * LANES)
    for i in range(_REGISTER_PLANE_COUNT, plane_count):
        counter_planes[i] = i_load(initial_planes + i * LANES)
    for run_start from 0 <= run_start < set_bit_count by _REGISTER_PLANE_RANGE:
        overflow = i_broadcast(0)
        for start from run_start <= start < min(run_start + _REGISTER_PLANE_RANGE, set_bit_count) by _ADDER_BATCH_SIZE:
            for i in range(2):
                eight_offsets = vector_offsets + start + 8 * i
                carry = _add_four_to_planes(low_planes, block, eight_offsets)
                second_carry = _add_four_to_planes(low_planes, block, eight_offsets + 4)
                carries_of_eight[i] = _add_two_to_plane(low_planes + 2, carry, second_carry)
            carry = _add_two_to_plane(low_planes + 3, carries_of_eight[0], carries_of_eight[1])
            for i in range(4, _REGISTER_PLANE_COUNT):
                carry = _add_one_to_plane(low_planes + i, carry)
            _add_one_to_plane(&overflow, carry)
        for i in range(_REGISTER_PLANE_COUNT, plane_count):
            overflow = _add_one_to_plane(counter_planes + i, overflow)
    for i in range(_REGISTER_PLANE_COUNT):
        counter_planes[i] = low_planes[i]


cdef inline i32v _compare_counters(
    const i32v* counter_planes, Py_ssize_t plane_count, Py_ssize_t min_count
) noexcept nogil:
    """Return a bit for each row, set if its counter is at least `min_count`: the carry of counter + ~min_count + 1."""
    cdef i32v addend, carry = i_broadcast(0xFFFFFFFFU)
    cdef Py_ssize_t i
    for i in range(plane_count):
        addend = i_broadcast(-((~min_count >> i) & 1))
        carry = _add_two_to_plane(&addend, carry, counter_planes[i])
    return carry


cdef inline void _record_surviving_tile(
    _SurvivingTiles* survivors, Py_ssize_t tile, const i32v* counter_planes, Py_ssize_t plane_count,
    Py_ssize_t max_total,
) noexcept nogil:
    """Append `tile` with the integer total of each of its rows, which is `max_total` minus twice the row's counter."""
    cdef Py_ssize_t i, v, start_row = tile % _BIT_BLOCK_TILES * TILE_ROWS
    cdef int64_t max_counter = (<int64_t>1 << plane_count) - 1
    cdef i32v complements[TILE_VECTORS]  # max_counter - counter, built by counting clear bits from the top plane down
    cdef i32v row_bits, total, min_total = i_broadcast(max_total - 2 * max_counter)
    cdef uint32_t lane_bits
    for v in range(TILE_VECTORS):
        complements[v] = i_broadcast(0)
    for i in reversed(range(plane_count)):
        lane_bits = read32(<const uint32_t*>(counter_planes + i) + start_row // _BITS_PER_LANE)
        for v in range(TILE_VECTORS):
            row_bits = i_broadcast(lane_bits >> (start_row % _BITS_PER_LANE + v * LANES))
            row_bits = i_and(row_bits, i_load(LANE_BIT_MASKS))
            complements[v] = i_count_less(i_shift_left(complements[v], 1), row_bits, i_broadcast(1))
    for v in range(TILE_VECTORS):
        total = i_add(i_shift_left(complements[v], 1), min_total)
        i_store(survivors.results + survivors.count * TILE_ROWS + v * LANES, total)
    survivors.tiles[survivors.count] = tile
    survivors.count += 1


cdef void _run_binary_microkernel(
    const _QuantizedRows* rows, const _ScanWorkspace* workspace, Py_ssize_t start_query, Py_ssize_t query_count,
    Py_ssize_t start_tile, Py_ssize_t stop_tile,
) noexcept nogil:
    """Record the surviving tiles of up to TILE_QUERIES queries. `start_tile` must be the first tile of a block."""
    cdef const _QuantizedQuery* queries = workspace.queries + start_query
    cdef const uint32_t* block
    cdef const Py_ssize_t* vector_offsets
    cdef Py_ssize_t q, i, block_tile, tile_in_lane, tile, nonzero_count, max_total
    cdef Py_ssize_t dims = rows.dims, plane_count = _get_plane_count(dims)
    cdef i32v counter_planes[TILE_QUERIES][_MAX_PLANE_COUNT]
    cdef i32v passing_rows
    cdef uint32_t row_masks[TILE_QUERIES * LANES]  # for each query and lane, one bit for each row that passes
    cdef uint32_t nonzero_indices[TILE_QUERIES * LANES + MAX_LANES]  # into `row_masks`
    cdef uint32_t nonzero_lanes, tile_mask
    cdef Py_ssize_t min_counts[TILE_QUERIES]
    cdef double min_count
    for q in range(query_count):
        workspace.survivors[q].count = 0
        min_count = (queries[q].set_bit_count + dims - <double>queries[q].kernel_threshold + 1) / 2
        min_counts[q] = <Py_ssize_t>min(max(min_count, 0), dims + 1)
    for block_tile from start_tile <= block_tile < stop_tile by _BIT_BLOCK_TILES:
        block = <const uint32_t*>_get_tile_codes(rows, block_tile)
        for q in range(query_count):
            vector_offsets = <const Py_ssize_t*>(workspace.query_codes + (start_query + q) * workspace.code_stride)
            _count_shared_bits(block, dims, vector_offsets, queries[q].set_bit_count, counter_planes[q])
        nonzero_count = 0
        for q in range(query_count):
            passing_rows = _compare_counters(counter_planes[q], plane_count, min_counts[q])
            i_store(row_masks + q * LANES, passing_rows)
            nonzero_lanes = f_le(f_abs(i_to_float(passing_rows)), f_broadcast(0)) ^ make_prefix_mask(LANES)
            i_compress_store(
                nonzero_indices + nonzero_count, i_add(i_load(LANE_INDICES), i_broadcast(q * LANES)), nonzero_lanes
            )
            nonzero_count += count_bits(nonzero_lanes)
        for i in range(nonzero_count):
            q = nonzero_indices[i] // LANES
            for tile_in_lane in range(_TILES_PER_LANE):
                tile = block_tile + nonzero_indices[i] % LANES * _TILES_PER_LANE + tile_in_lane
                tile_mask = (row_masks[nonzero_indices[i]] >> (tile_in_lane * TILE_ROWS)) & make_prefix_mask(TILE_ROWS)
                if tile_mask and tile < stop_tile:
                    max_total = queries[q].set_bit_count + dims
                    _record_surviving_tile(workspace.survivors + q, tile, counter_planes[q], plane_count, max_total)
