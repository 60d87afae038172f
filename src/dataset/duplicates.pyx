# Detection of byte-identical rows, with open-addressing hash tables and linear probing.

cdef enum:
    _COLLISION_SAMPLE_FACTOR = 4  # the sample has 4 * sqrt(row count) rows


def hash_rows(rows, uint32_t[::1] hashes):
    """Write the hash of row i to hashes[i]."""
    cdef Matrix matrix = view_matrix(rows)
    cdef Py_ssize_t i
    with nogil:
        for i in range(hashes.shape[0]):
            hashes[i] = hash_bytes(get_row_pointer(&matrix, i), matrix.row_bytes)


cdef inline bint _are_rows_identical(const Matrix* matrix, Py_ssize_t row, Py_ssize_t other_row) noexcept nogil:
    return memcmp(get_row_pointer(matrix, row), get_row_pointer(matrix, other_row), matrix.row_bytes) == 0


def find_representatives(rows, const uint32_t[::1] hashes, const int32_t[::1] row_ids, int32_t[::1] representatives):
    """For each row in `row_ids`, set representatives[row] to the first row in `row_ids` with the same bytes."""
    cdef Matrix matrix = view_matrix(rows)
    cdef int32_t[::1] table = np.full(2 << len(row_ids).bit_length(), -1, np.int32)
    cdef Py_ssize_t i, slot, slot_mask = table.shape[0] - 1
    cdef int32_t row_id, representative
    with nogil:
        for i in range(row_ids.shape[0]):
            row_id = row_ids[i]
            slot = hashes[row_id] & slot_mask
            while True:
                if table[slot] < 0:
                    table[slot] = row_id
                representative = table[slot]
                if hashes[representative] == hashes[row_id] and _are_rows_identical(&matrix, representative, row_id):
                    break
                slot = (slot + 1) & slot_mask
            representatives[row_id] = representative


def count_sample_collisions(rows, const int32_t[::1] row_ids):
    """Return the number of pairs with equal hashes in a fixed sample of `row_ids`, or of all rows if that is None.

    By the birthday bound, it is about 8 * c if the average row has c duplicates.
    """
    cdef Matrix matrix = view_matrix(rows)
    cdef const int32_t* selection = get_optional_pointer(row_ids)
    cdef Py_ssize_t row_count = matrix.row_count if row_ids is None else row_ids.shape[0]
    cdef Py_ssize_t sample_size = _COLLISION_SAMPLE_FACTOR * <Py_ssize_t>sqrt(row_count)
    cdef Py_ssize_t slot_count = 2 << get_bit_length(sample_size), slot_mask = slot_count - 1
    cdef Py_ssize_t prefetch_distance = get_prefetch_distance(&matrix)
    cdef Scratch scratch = Scratch()
    # A row that is drawn twice must not count as its own duplicate.
    cdef uint8_t* sampled_bitset = <uint8_t*>scratch.allocate_zeros(row_count // 8 + 1)
    cdef uint32_t* slot_hashes = <uint32_t*>scratch.allocate(slot_count * sizeof(uint32_t))
    cdef int32_t* slot_row_counts = <int32_t*>scratch.allocate_zeros(slot_count * sizeof(int32_t))
    cdef Py_ssize_t i, index, prefetch_index, slot, collision_count = 0
    cdef uint32_t row_hash
    cdef uint8_t bit
    with nogil:
        for i in range(sample_size):
            prefetch_index = <Py_ssize_t>(hash_to_uniform(i + prefetch_distance) * row_count)
            prefetch_row(&matrix, get_selected_index(selection, prefetch_index), MAX_PREFETCH_LINES)
            index = <Py_ssize_t>(hash_to_uniform(i) * row_count)
            bit = 1 << (index % 8)
            if sampled_bitset[index // 8] & bit:
                continue
            sampled_bitset[index // 8] |= bit
            row_hash = hash_bytes(get_row_pointer(&matrix, get_selected_index(selection, index)), matrix.row_bytes)
            slot = row_hash & slot_mask
            while slot_row_counts[slot] and slot_hashes[slot] != row_hash:
                slot = (slot + 1) & slot_mask
            collision_count += slot_row_counts[slot]
            slot_hashes[slot] = row_hash
            slot_row_counts[slot] += 1
    return collision_count
