# The True entries of a boolean array. As in NumPy, any nonzero byte is True.

cdef enum:
    _COUNTED_BLOCK_BYTES = 128  # so that the count of a block fits in one byte, and is vectorized in bytes
    _WORD_BYTES = 4
    _LISTED_BLOCK_WORDS = 1024


def count_true(mask):
    """Like np.count_nonzero, for a C-contiguous boolean vector."""
    cdef const uint8_t* values = <const uint8_t*>get_readonly_pointer(mask)
    cdef Py_ssize_t i, start, count = 0, size = len(mask)
    cdef uint8_t block_count
    for start from 0 <= start <= size - _COUNTED_BLOCK_BYTES by _COUNTED_BLOCK_BYTES:
        block_count = 0
        for i in range(_COUNTED_BLOCK_BYTES):
            block_count += values[start + i] != 0
        count += block_count
    for i in range(size - size % _COUNTED_BLOCK_BYTES, size):
        count += values[i] != 0
    return count


cdef inline Py_ssize_t _list_nonzero_words(
    const uint8_t* values, Py_ssize_t start, Py_ssize_t stop, int32_t* word_offsets
) noexcept nogil:
    """Write the offsets of the nonzero words from byte `start` to `stop`, which span whole vectors. Return how many."""
    cdef Py_ssize_t offset, count = 0
    cdef i32v offsets = i_add(i_shift_left(i_load(LANE_INDICES), 2), i_broadcast(start))
    cdef uint32_t lanes
    for offset from start <= offset < stop by LANES * _WORD_BYTES:
        lanes = f_le(f_broadcast(1), f_abs(i_to_float(i_load(values + offset))))
        i_compress_store(word_offsets + count, offsets, lanes)
        count += count_bits(lanes)
        offsets = i_add(offsets, i_broadcast(LANES * _WORD_BYTES))
    return count


def list_true(mask):
    """Like np.flatnonzero, with int32 indices, for a C-contiguous boolean vector. No branch depends on an entry."""
    cdef const uint8_t* values = <const uint8_t*>get_readonly_pointer(mask)
    cdef Py_ssize_t i, j, start, stop, offset, count = 0, size = len(mask), true_count = count_true(mask)
    cdef Py_ssize_t vectorized_size = size & -(LANES * _WORD_BYTES)
    cdef int32_t word_offsets[_LISTED_BLOCK_WORDS + LANES]
    # `count` is clamped after each block, in case another thread modifies `mask`.
    result = np.empty(true_count + _LISTED_BLOCK_WORDS * _WORD_BYTES, np.int32)
    cdef int32_t* indices = <int32_t*>get_writable_pointer(result)
    with nogil:
        for start from 0 <= start < vectorized_size by _LISTED_BLOCK_WORDS * _WORD_BYTES:
            stop = min(start + _LISTED_BLOCK_WORDS * _WORD_BYTES, vectorized_size)
            for i in range(_list_nonzero_words(values, start, stop, word_offsets)):
                offset = word_offsets[i]
                for j in range(_WORD_BYTES):
                    indices[count] = offset + j
                    count += values[offset + j] != 0
            count = min(count, true_count)
        for offset in range(vectorized_size, size):
            indices[count] = offset
            count += values[offset] != 0
    return result[:count]
