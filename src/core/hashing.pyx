# Non-cryptographic hashing with an xorshift-multiply mixer, in the style of SplitMix64, and a counter-based
# pseudo-random generator built on it.

cdef inline uint64_t mix_hash64(uint64_t word) noexcept nogil:
    word = (word ^ (word >> 32)) * 0x9E3779B97F4A7C15ULL
    return (word ^ (word >> 29)) * 0xBF58476D1CE4E5B9ULL


cdef inline uint32_t hash_bytes(const char* data, Py_ssize_t size_bytes) noexcept nogil:
    """Hash each 64-bit word with its index and add the results, so that no word waits for the previous one."""
    cdef uint64_t total = 0, tail = 0, index_salt
    cdef Py_ssize_t i, word_bytes = sizeof(uint64_t)
    for i in range(size_bytes // word_bytes):
        index_salt = <uint64_t>i * 0xD6E8FEB86659FD93ULL
        total += mix_hash64(read64(data + i * word_bytes) + index_salt)
    for i in range(size_bytes & -word_bytes, size_bytes):
        tail = (tail << 8) | <uint8_t>data[i]
    return mix_hash64(total ^ tail) >> 32


cdef inline double hash_to_uniform(Py_ssize_t counter) noexcept nogil:
    """Return a pseudo-random number in [0, 1) that depends only on `counter`."""
    cdef double seed = counter + 1
    return hash_bytes(<const char*>&seed, sizeof(double)) * 2.0 ** -32
