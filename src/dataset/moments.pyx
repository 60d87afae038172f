# Exact sums of values and of their squares, which therefore do not depend on the order of the rows. Significands are
# added as integers, with separate accumulators for each exponent (a large superaccumulator; Neal, 2015).

cdef enum:
    _EXPONENT_COUNT = 2048
    _SIGNIFICAND_BITS = 52  # stored
    _DIGIT_BITS = 18  # a significand has three digits, and its square has five
    _MAX_MOMENT_ROWS = 1 << 24  # each row adds less than 2**(2 * _DIGIT_BITS + 2) to an accumulator

cdef struct _ExponentSums:
    int64_t total[2]  # in base 2**_DIGIT_BITS, least significant first
    int64_t squares[5]
    int64_t count


cdef inline void _add_to_moments(_ExponentSums* table, uint64_t bits) noexcept nogil:
    cdef Py_ssize_t exponent = (bits >> _SIGNIFICAND_BITS) % _EXPONENT_COUNT
    cdef int64_t leading_bit = <int64_t>1 << _SIGNIFICAND_BITS, digit_mask = (1 << _DIGIT_BITS) - 1
    cdef int64_t significand = (bits & (leading_bit - 1)) | (leading_bit if exponent else 0)
    cdef int64_t sign = 1 - 2 * <int64_t>(bits >> 63)
    cdef int64_t low = significand & digit_mask, middle = (significand >> _DIGIT_BITS) & digit_mask
    cdef int64_t high = significand >> (2 * _DIGIT_BITS)
    cdef _ExponentSums* sums = table + exponent
    sums.total[0] += sign * low
    sums.total[1] += sign * (significand >> _DIGIT_BITS)
    sums.squares[0] += low * low
    sums.squares[1] += 2 * low * middle
    sums.squares[2] += 2 * low * high + middle * middle
    sums.squares[3] += 2 * middle * high
    sums.squares[4] += high * high
    sums.count += 1


cdef object _combine_digits(const int64_t* digits, Py_ssize_t count):
    cdef object value = 0
    cdef Py_ssize_t i
    for i in reversed(range(count)):
        value = (value << <int>_DIGIT_BITS) + <object>digits[i]
    return value


def compute_exact_moments(const double[:, :] rows):
    """Return, for each column, the number of finite values, their sum and the sum of their squares.

    The sums are integers, in units of 2**-1074 and of 2**-2148. Each column takes 128 KiB of temporary memory.
    """
    if rows.shape[0] > _MAX_MOMENT_ROWS:
        raise ValueError(f"rows has {rows.shape[0]} rows, but the accumulators allow {<int>_MAX_MOMENT_ROWS}")
    cdef Scratch scratch = Scratch()
    cdef Py_ssize_t i, j, exponent, column_count = rows.shape[1]
    cdef _ExponentSums* tables = <_ExponentSums*>scratch.allocate_zeros(
        column_count * _EXPONENT_COUNT * sizeof(_ExponentSums)
    )
    cdef const _ExponentSums* sums
    cdef object shift, value_count, total, sum_of_squares
    with nogil:
        for i in range(rows.shape[0]):
            for j in range(column_count):
                _add_to_moments(tables + j * _EXPONENT_COUNT, read64(&rows[i, j]))
    moments = []
    for j in range(column_count):
        value_count = total = sum_of_squares = 0
        for exponent in range(_EXPONENT_COUNT - 1):  # the last exponent is that of infinity and NaN
            sums = tables + j * _EXPONENT_COUNT + exponent
            if sums.count:
                shift = max(exponent - 1, 0)  # subnormal values have the unit of exponent 1
                value_count += sums.count
                total += _combine_digits(sums.total, 2) << shift
                sum_of_squares += _combine_digits(sums.squares, 5) << (2 * shift)
        moments.append((value_count, total, sum_of_squares))
    return moments
