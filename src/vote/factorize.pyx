# Factorization in one pass: equal values get equal codes, numbered by first occurrence, so that the caller has to sort
# only the distinct values. Fixed-size values use an open-addressing hash table with linear probing and Fibonacci
# hashing (Knuth, The Art of Computer Programming, vol. 3, section 6.4).

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

ctypedef fused _word:
    unsigned char
    uint32_t

cdef enum:
    _INITIAL_TABLE_BITS = 10
    _LOAD_FACTOR_BITS = 2  # the table is at most 1 / 2**2 full
    _TABLE_GROWTH_BITS = 2


cdef inline Py_ssize_t _find_slot(
    const _word* items, Py_ssize_t words_per_item, Py_ssize_t item_index, const int64_t* table, int table_bits
) noexcept nogil:
    """Return the slot of an item equal to `items[item_index]`, or else the empty slot where it belongs.

    A slot holds 1 + the index of an item, or 0 if it is empty.
    """
    cdef const _word* key = items + item_index * words_per_item
    cdef const _word* stored_key
    cdef uint64_t golden_ratio_multiplier = 0x9E3779B97F4A7C15ULL
    cdef uint64_t key_hash = 0
    cdef uint32_t differing_bits
    cdef Py_ssize_t slot_mask = (<Py_ssize_t> 1 << table_bits) - 1
    cdef Py_ssize_t i, slot
    for i in range(words_per_item):
        key_hash = ((key_hash >> 32) ^ key_hash ^ key[i]) * golden_ratio_multiplier
    slot = key_hash >> (64 - table_bits)
    while table[slot]:
        stored_key = items + (table[slot] - 1) * words_per_item
        differing_bits = 0
        for i in range(words_per_item):
            differing_bits |= key[i] ^ stored_key[i]
        if not differing_bits:
            break
        slot = (slot + 1) & slot_mask
    return slot


cdef Py_ssize_t _factorize_words(
    const _word* items, Py_ssize_t item_count, Py_ssize_t words_per_item, int32_t* codes, int64_t* first_indices
) noexcept nogil:
    """Fill `codes` and `first_indices`. Return the number of distinct items, or -1 if an allocation fails."""
    cdef int table_bits = _INITIAL_TABLE_BITS
    cdef Py_ssize_t distinct_count = 0
    cdef Py_ssize_t item_index, slot, code
    cdef int64_t* table = <int64_t*> calloc(<size_t> 1 << table_bits, sizeof(int64_t))
    if table == NULL:
        return -1
    for item_index in range(item_count):
        if distinct_count >> (table_bits - _LOAD_FACTOR_BITS):
            table_bits += _TABLE_GROWTH_BITS
            free(table)
            table = <int64_t*> calloc(<size_t> 1 << table_bits, sizeof(int64_t))
            if table == NULL:
                return -1
            for code in range(distinct_count):
                slot = _find_slot(items, words_per_item, first_indices[code], table, table_bits)
                table[slot] = first_indices[code] + 1
        slot = _find_slot(items, words_per_item, item_index, table, table_bits)
        if table[slot]:
            codes[item_index] = codes[table[slot] - 1]
        else:
            table[slot] = item_index + 1
            codes[item_index] = <int32_t> distinct_count
            first_indices[distinct_count] = item_index
            distinct_count += 1
    free(table)
    return distinct_count


def factorize_bytes(const unsigned char[:, ::1] items):
    """Return a code for each row of `items`, and for each code the index of the first row that has it."""
    cdef Py_ssize_t item_count = items.shape[0]
    cdef Py_ssize_t item_bytes = items.shape[1]
    cdef Py_ssize_t distinct_count
    codes_array = _np_empty(item_count, _np_int32)
    first_indices_array = _np_empty(item_count, _np_int64)
    if item_count == 0:
        return codes_array, first_indices_array
    cdef int32_t[::1] codes = codes_array
    cdef int64_t[::1] first_indices = first_indices_array
    cdef const unsigned char* data = &items[0, 0]
    with nogil:
        if item_bytes % sizeof(uint32_t) == 0 and <size_t> data % sizeof(uint32_t) == 0:
            distinct_count = _factorize_words(
                <const uint32_t*> data, item_count, item_bytes // sizeof(uint32_t), &codes[0], &first_indices[0]
            )
        else:
            distinct_count = _factorize_words(data, item_count, item_bytes, &codes[0], &first_indices[0])
    if distinct_count < 0:
        raise MemoryError
    return codes_array, first_indices_array[:distinct_count]


def factorize_objects(list items):
    """Return a code for each of the hashable `items`, and for each code the index of the first item that has it."""
    cdef Py_ssize_t item_count = len(items)
    cdef Py_ssize_t item_index
    cdef dict code_by_item = {}
    codes_array = _np_empty(item_count, _np_int32)
    first_indices_array = _np_empty(item_count, _np_int64)
    cdef int32_t[::1] codes = codes_array
    cdef int64_t[::1] first_indices = first_indices_array
    for item_index in range(item_count):
        item = items[item_index]
        code = code_by_item.get(item)
        if code is None:
            first_indices[len(code_by_item)] = item_index
            code = len(code_by_item)
            code_by_item[item] = code
        codes[item_index] = code
    return codes_array, first_indices_array[:len(code_by_item)]
