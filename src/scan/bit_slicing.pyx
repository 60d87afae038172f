# The bit-sliced (vertical) layout of two-valued coordinates. One vector holds one coordinate of a block of 32 * LANES
# rows, one bit for each row. A query adds up only the vectors of its own set bits, in counters that are sliced in the
# same way: one vector, called a plane, for each binary digit. A row-wise popcount of q ^ x measured slower: half the
# speed without a vector popcount instruction, or where set bits are rare.
#
#   a block   | coordinate 0 | ... | coordinate dims - 1 | all zeros | counter plane 0 | counter plane 1 | ...
#
# If x has z clear bits and shares s set bits with q, their Hamming distance is |q| + dims - z - 2 s. So each row's
# counter starts at ceil(z / 2), which the stored planes hold, and the row offset corrects for an odd z.

cdef enum:
    _BITS_PER_LANE = 32
    _BIT_BLOCK_TILES = _BITS_PER_LANE * LANES // TILE_ROWS
    _ADDER_BATCH_SIZE = 16  # vectors that one round of carry-save adders takes
    _REGISTER_PLANE_COUNT = 8  # the low counter planes, which stay in registers
    _MAX_PLANE_COUNT = 32


cdef inline Py_ssize_t _get_plane_count(Py_ssize_t dims) noexcept nogil:
    return max(get_bit_length(dims + 1), <int>_REGISTER_PLANE_COUNT)


cdef inline Py_ssize_t _get_bit_block_vector_count(Py_ssize_t dims) noexcept nogil:
    return dims + 1 + _get_plane_count(dims)


cdef inline f32v _load_binary_coordinates(const double* coordinates) noexcept nogil:
    return f_from_doubles(d_load(coordinates), d_load(coordinates + D_LANES))


cdef void _transpose_row_bits(
    const _QuantizedRows* rows, const _InvertedList* inverted_list, const double* coordinates, Py_ssize_t row,
    uint32_t* pending_lane,
) noexcept nogil:
    """Store row number `row` of the list. Rows must be added in order.

    `pending_lane` starts as zeros and collects the bits of 32 rows, which make one lane of each vector of the block.
    """
    cdef Py_ssize_t j, dims = rows.dims, clear_bit_count = dims
    cdef Py_ssize_t tile = inverted_list.first_tile + row // TILE_ROWS
    cdef uint32_t row_bit = <uint32_t>1 << (row % _BITS_PER_LANE)
    cdef f32v values, row_bits, zero = f_broadcast(0)
    for j from 0 <= j < dims by LANES:
        values = _load_binary_coordinates(coordinates + j)
        clear_bit_count -= LANES - count_bits(f_le(values, zero))
        row_bits = f_select_le(values, zero, zero, f_broadcast(bits_to_float(row_bit)))
        i_store(pending_lane + j, i_add(i_load(pending_lane + j), f_to_bits(row_bits)))

    cdef Py_ssize_t initial_count = (clear_bit_count + 1) // 2
    for j in range(_get_plane_count(dims)):
        pending_lane[dims + 1 + j] |= row_bit * ((initial_count >> j) & 1)
    cdef float* corrections = _get_tile_corrections(rows, tile) + row % TILE_ROWS
    corrections[0] = dims - clear_bit_count
    corrections[TILE_ROWS] = clear_bit_count % 2 * inverted_list.quantization_step

    cdef uint32_t* block = <uint32_t*>_get_tile_codes(rows, tile - tile % _BIT_BLOCK_TILES)
    cdef Py_ssize_t lane = row // _BITS_PER_LANE % LANES
    if (row + 1) % _BITS_PER_LANE == 0 or row + 1 == inverted_list.row_count:
        for j in range(_get_bit_block_vector_count(dims)):
            block[j * LANES + lane] = pending_lane[j]
            pending_lane[j] = 0


cdef Py_ssize_t _find_set_bits(const double* coordinates, Py_ssize_t dims, Py_ssize_t* vector_offsets) noexcept nogil:
    """Write the offset within a block of the vector of each set bit of a query, and return their count.

    A batch of offsets of the all-zero vector follows as padding.
    """
    cdef Py_ssize_t j, count = 0
    cdef uint32_t set_lanes
    for j from 0 <= j < dims by LANES:
        set_lanes = f_le(_load_binary_coordinates(coordinates + j), f_broadcast(0)) ^ make_prefix_mask(LANES)
        while set_lanes:
            vector_offsets[count] = (j + find_lowest_bit(set_lanes)) * LANES
            set_lanes &= set_lanes - 1
            count += 1
    for j in range(_ADDER_BATCH_SIZE):
        vector_offsets[count + j] = dims * LANES
    return count
