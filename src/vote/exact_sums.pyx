# Exact sums of floats, which depend neither on the order nor on the grouping of their terms (a small superaccumulator;
# Neal, 2015). A sum is stored as its nonzero digits in a balanced base-2**30 system, which is a unique representation.

cimport cython
from libc.math cimport ldexp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy

cdef enum:
    _DIGIT_BITS = 30  # an int64 accumulator then holds 2**33 terms
    _DIGIT_COUNT = 73  # 2098 bits for a float64, and the carries
    _MIN_EXPONENT = -1074  # of the unit of digit 0

cdef double _DIGIT_UNITS[_DIGIT_COUNT]
_DIGIT_UNITS[:] = [ldexp(1, _MIN_EXPONENT + _DIGIT_BITS * i) for i in range(_DIGIT_COUNT)]


cdef struct _Accumulator:
    int32_t start, stop  # the range of `digits` in use; `stop` is 0 if there is none
    int64_t digits[_DIGIT_COUNT]

cdef struct _SumTable:
    # The arrays of a TieSums; see knn_fast/_prediction/tie_sums.py.
    const int64_t* row_counts
    const int64_t* offsets
    const int32_t* slots
    const double* digits

cdef struct _DoubleDouble:
    double high, low


cdef _SumTable _view_sum_table(_NeighborListView view, sums) except *:
    """The table is valid as long as `view` exists."""
    row_counts, offsets, slots, digits = sums
    return _SumTable(
        <const int64_t*> view.acquire_data(row_counts, sizeof(int64_t)),
        <const int64_t*> view.acquire_data(offsets, sizeof(int64_t)),
        <const int32_t*> view.acquire_data(slots, sizeof(int32_t)),
        <const double*> view.acquire_data(digits, sizeof(double)),
    )


cdef inline _DoubleDouble _read_sum(const _SumTable* table, Py_ssize_t* index, Py_ssize_t stop) noexcept nogil:
    """Return the sum whose first digit is at `index[0]`, and advance that to the next sum."""
    cdef int32_t slot = table.slots[index[0]]
    cdef _DoubleDouble total = _DoubleDouble(0, 0)
    cdef double digit, high
    while index[0] < stop and table.slots[index[0]] == slot:
        digit = table.digits[index[0]]
        high = digit + total.high
        total.low += total.high - (high - digit)  # exact, because `digit` exceeds the sum of the lower ones
        total.high = high
        index[0] += 1
    return total


@cython.final
@cython.internal
cdef class _SumWriter:
    """Builds a TieSums. Terms are added to the current entry, until `finish_entry` starts the next."""

    cdef _Accumulator* accumulators  # one for each slot
    cdef int32_t* used_slots
    cdef Py_ssize_t used_count, entry_index, capacity
    cdef _NeighborListView view  # holds the buffers of the arrays
    cdef object row_count_array, offset_array
    cdef int64_t* row_counts
    cdef int64_t* offsets
    cdef int32_t* slots
    cdef double* digits

    def __cinit__(self, Py_ssize_t entry_count, Py_ssize_t slot_count):
        self.view = _NeighborListView.__new__(_NeighborListView)
        self.row_count_array = _np_zeros(entry_count, _np_int64)
        self.offset_array = _np_zeros(entry_count + 1, _np_int64)
        self.row_counts = <int64_t*> self.view.acquire_data(self.row_count_array, sizeof(int64_t))
        self.offsets = <int64_t*> self.view.acquire_data(self.offset_array, sizeof(int64_t))
        self.accumulators = <_Accumulator*> calloc(slot_count, sizeof(_Accumulator))
        self.used_slots = <int32_t*> malloc(slot_count * sizeof(int32_t))
        if self.accumulators == NULL or self.used_slots == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.accumulators)
        free(self.used_slots)
        free(self.slots)
        free(self.digits)

    cdef inline void add_term(self, int32_t slot, double term) noexcept nogil:
        """An infinite or NaN term, which only an overflow can give, counts as about 2**1024."""
        if term == 0:
            return
        cdef uint64_t bits, digit_mask = (1 << _DIGIT_BITS) - 1, leading_bit = <uint64_t> 1 << 52
        memcpy(&bits, &term, sizeof(double))
        cdef uint64_t exponent = (bits >> 52) & 0x7FF
        cdef uint64_t significand = (bits & (leading_bit - 1)) | (leading_bit if exponent else 0)
        cdef uint64_t position = exponent - 1 if exponent else 0
        cdef int32_t start = position // _DIGIT_BITS
        cdef int shift = position % _DIGIT_BITS
        cdef int64_t sign = -1 if bits >> 63 else 1
        cdef _Accumulator* accumulator = self.accumulators + slot
        if accumulator.stop == 0:
            self.used_slots[self.used_count] = slot
            self.used_count += 1
            accumulator.start = start
        accumulator.start = min(accumulator.start, start)
        accumulator.stop = max(accumulator.stop, start + 3)
        accumulator.digits[start] += sign * <int64_t> ((significand << shift) & digit_mask)
        significand >>= _DIGIT_BITS - shift
        accumulator.digits[start + 1] += sign * <int64_t> (significand & digit_mask)
        accumulator.digits[start + 2] += sign * <int64_t> (significand >> _DIGIT_BITS)

    cdef inline void add_entry(self, const _SumTable* table, Py_ssize_t index) noexcept nogil:
        cdef Py_ssize_t i
        self.row_counts[self.entry_index] += table.row_counts[index]
        for i in range(table.offsets[index], table.offsets[index + 1]):
            self.add_term(table.slots[i], table.digits[i])

    cdef int finish_entry(self) except -1 nogil:
        cdef Py_ssize_t i, j, count = self.offsets[self.entry_index]
        cdef int64_t carry, digit, half_base = 1 << (_DIGIT_BITS - 1)
        cdef _Accumulator* accumulator
        for i in range(self.used_count):
            self._ensure_capacity(count + _DIGIT_COUNT)
            accumulator = self.accumulators + self.used_slots[i]
            carry, j = 0, accumulator.start
            while j < accumulator.stop or carry:
                digit = accumulator.digits[j] + carry
                accumulator.digits[j] = 0
                carry = (digit + half_base) >> _DIGIT_BITS
                digit -= carry * 2 * half_base
                self.slots[count] = self.used_slots[i]
                self.digits[count] = digit * _DIGIT_UNITS[j]
                count += digit != 0
                j += 1
            accumulator.stop = 0
        self.used_count = 0
        self.entry_index += 1
        self.offsets[self.entry_index] = count
        return 0

    cdef inline int copy_entry(self, const _SumTable* table, Py_ssize_t index) except -1 nogil:
        """`add_entry` and `finish_entry`, if the current entry has no other term."""
        cdef Py_ssize_t i, count = self.offsets[self.entry_index]
        self._ensure_capacity(count + table.offsets[index + 1] - table.offsets[index])
        for i in range(table.offsets[index], table.offsets[index + 1]):
            self.slots[count] = table.slots[i]
            self.digits[count] = table.digits[i]
            count += 1
        self.row_counts[self.entry_index] = table.row_counts[index]
        self.entry_index += 1
        self.offsets[self.entry_index] = count
        return 0

    cdef inline int _ensure_capacity(self, Py_ssize_t count) except -1 nogil:
        if count <= self.capacity:
            return 0
        cdef void* slots = realloc(self.slots, 2 * count * sizeof(int32_t))
        if slots != NULL:
            self.slots = <int32_t*> slots
        cdef void* digits = realloc(self.digits, 2 * count * sizeof(double))
        if digits != NULL:
            self.digits = <double*> digits
        if slots == NULL or digits == NULL:
            with gil:
                raise MemoryError
        self.capacity = 2 * count
        return 0

    cdef tuple get_arrays(self):
        cdef Py_ssize_t count = self.offsets[self.entry_index]
        slot_array, digit_array = _np_empty(count, _np_int32), _np_empty(count)
        if count:
            memcpy(self.view.acquire_data(slot_array, sizeof(int32_t)), self.slots, count * sizeof(int32_t))
            memcpy(self.view.acquire_data(digit_array, sizeof(double)), self.digits, count * sizeof(double))
        return self.row_count_array, self.offset_array, slot_array, digit_array


def add_sums(sums, const int64_t[::1] indices, const int64_t[::1] offsets):
    """Return the arrays of a TieSums whose entry i adds the entries `indices[offsets[i]:offsets[i + 1]]` of `sums`."""
    cdef _NeighborListView view = _NeighborListView.__new__(_NeighborListView)
    cdef _SumTable table = _view_sum_table(view, sums)
    cdef _SumWriter writer = _SumWriter(offsets.shape[0] - 1, sums[2].max(initial=0) + 1)
    cdef Py_ssize_t entry_index, i
    with nogil:
        for entry_index in range(offsets.shape[0] - 1):
            if offsets[entry_index + 1] - offsets[entry_index] == 1:
                writer.copy_entry(&table, indices[offsets[entry_index]])
                continue
            for i in range(offsets[entry_index], offsets[entry_index + 1]):
                writer.add_entry(&table, indices[i])
            writer.finish_entry()
    return writer.get_arrays()
