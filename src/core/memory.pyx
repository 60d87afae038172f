# Aligned allocation. An owner object keeps each buffer alive, so that the kernels can hold raw pointers.

cdef enum:
    CACHE_LINE_BYTES = 64  # also the size of the widest vector
    HUGE_PAGE_BYTES = 1 << 21
    _MAX_MALLOC_BYTES = 3 << 20  # up to this size, zeroing a huge page costs more than the page faults that it saves
    _ARENA_BYTES = 9 * HUGE_PAGE_BYTES  # enough for most chunks; untouched pages use no physical memory

# Looking these up for each buffer would be a large part of a small build.
cdef object _allocate_array = np.empty
cdef object _convert_to_contiguous = np.ascontiguousarray
cdef object _UINT8_DTYPE = np.dtype(np.uint8)
cdef object _FLOAT64_DTYPE = np.dtype(np.float64)


cdef int raise_memory_error() except -1 nogil:
    with gil:
        raise MemoryError("knn_fast ran out of memory")


cdef inline Py_ssize_t get_alignment_padding(size_t alignment, const void* address) noexcept nogil:
    """Return the byte count from `address` to the next multiple of `alignment`, which is a power of two."""
    return -<size_t>address & (alignment - 1)


cdef inline char* align_to_cache_line(char* address) noexcept nogil:
    return address + get_alignment_padding(CACHE_LINE_BYTES, address)


cdef void* _get_buffer_pointer(array, int flags) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, flags)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


cdef inline const char* get_readonly_pointer(array) except? NULL:
    """Return the data of a C-contiguous array, which the caller keeps alive."""
    return <const char*>_get_buffer_pointer(array, PyBUF_C_CONTIGUOUS)


cdef inline void* get_writable_pointer(array) except NULL:
    """Return the data of a writable C-contiguous array, which the caller keeps alive."""
    return _get_buffer_pointer(array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)


cpdef allocate_huge_page_array(tuple shape, dtype):
    """Like np.empty, but an array of at least HUGE_PAGE_BYTES is aligned to a huge page.

    Small pages take about ten times as long to fault in. NumPy requests huge pages for arrays of twice that size or
    more, and gets only the pages that lie entirely within the array.
    """
    cdef Py_ssize_t item_count = prod(shape)
    cdef Py_ssize_t item_bytes = np.dtype(dtype).itemsize
    cdef Py_ssize_t items_per_page = HUGE_PAGE_BYTES // item_bytes
    if item_count < items_per_page:
        return np.empty(shape, dtype)
    array = np.empty(item_count + items_per_page, dtype)
    cdef Py_ssize_t start = get_alignment_padding(HUGE_PAGE_BYTES, get_writable_pointer(array)) // item_bytes
    return array[start:start + item_count].reshape(shape)


@cython.final
cdef class BufferOwner:
    """Owns the buffers behind an object's raw pointers. They are NumPy arrays, so that tracemalloc reports them."""

    cdef list keepalive

    def __cinit__(self):
        self.keepalive = []

    cdef void* allocate(self, Py_ssize_t size_bytes) except NULL:
        """Return uninitialized memory, aligned to a cache line, with padding for one vector access past its end."""
        size_bytes += 2 * CACHE_LINE_BYTES
        if size_bytes < HUGE_PAGE_BYTES:
            array = _allocate_array(size_bytes, _UINT8_DTYPE)
        else:
            array = allocate_huge_page_array((size_bytes,), _UINT8_DTYPE)
        self.keepalive.append(array)
        return align_to_cache_line(<char*>get_writable_pointer(array))

    cdef double* copy_doubles(self, values, double fill_value=0) except NULL:
        """Return a flat copy of `values`, padded with `fill_value` to a multiple of MAX_LANES."""
        source = _convert_to_contiguous(values, _FLOAT64_DTYPE)
        cdef Py_ssize_t i, count = source.size, padded_count = round_up_to_lanes(count)
        cdef double* copy = <double*>self.allocate(padded_count * sizeof(double))
        memcpy(copy, get_readonly_pointer(source), count * sizeof(double))  # `source` may be unaligned
        for i in range(count, padded_count):
            copy[i] = fill_value
        return copy


@cython.final
@cython.no_gc
cdef class Scratch:
    """Owns one call's temporary memory: like BufferOwner, but cheap enough for a single query, and usable in nogil.

    The first _MAX_MALLOC_BYTES come from malloc, and the rest from a bump allocator over arenas of huge pages, because
    small pages would be faulted in again for each chunk.
    """

    cdef void** last_block  # the head of a linked list: each malloc block starts with a pointer to the previous one
    cdef Py_ssize_t allocated_bytes
    cdef char* arena_cursor  # the first free byte of the current arena
    cdef Py_ssize_t arena_free_bytes
    cdef BufferOwner arenas

    cdef int add_arena(self, Py_ssize_t min_bytes) except -1:
        if self.arenas is None:
            self.arenas = BufferOwner()
        self.arena_free_bytes = max(min_bytes, <Py_ssize_t>_ARENA_BYTES)
        self.arena_cursor = <char*>self.arenas.allocate(self.arena_free_bytes)
        return 0

    cdef void* allocate_from_arena(self, Py_ssize_t size_bytes) except NULL nogil:
        if size_bytes > self.arena_free_bytes:
            with gil:
                self.add_arena(size_bytes)
        cdef char* block = self.arena_cursor
        self.arena_cursor += size_bytes
        self.arena_free_bytes -= size_bytes
        return block

    cdef void* allocate(self, Py_ssize_t size_bytes) except NULL nogil:
        """Return uninitialized memory, aligned to a cache line, with padding for one vector access past its end."""
        self.allocated_bytes += size_bytes
        if self.allocated_bytes > _MAX_MALLOC_BYTES:
            return self.allocate_from_arena((size_bytes + 2 * CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES)
        # One cache line each for the list pointer, the alignment and the padding.
        cdef void** block = <void**>malloc(size_bytes + 3 * CACHE_LINE_BYTES)
        if block == NULL:
            raise_memory_error()
        block[0] = self.last_block
        self.last_block = block
        return align_to_cache_line(<char*>(block + 1))

    cdef void* allocate_zeros(self, Py_ssize_t size_bytes) except NULL nogil:
        """Like `allocate`, with the memory and its padding set to zero."""
        return memset(self.allocate(size_bytes), 0, size_bytes + CACHE_LINE_BYTES)

    def __dealloc__(self):
        cdef void** block
        while self.last_block != NULL:
            block = self.last_block
            self.last_block = <void**>block[0]
            free(block)
