# The terms of an additive model: one function of each column, given by its effects at ascending knots.
#
# A numeric term is linear between its knots, and constant outside them. The knots of a categorical term are category
# codes, and any other code has no effect. The last knot of every term is NaN, and stands for a missing value.

from libc.stdint cimport int64_t, uint8_t


cdef struct _KnotPosition:
    Py_ssize_t index  # of the last knot that is not above the value, or -1 for a category without a knot
    double fraction  # of the interval to the next knot. If it is 0, that knot may not exist.


cdef inline _KnotPosition _locate_value(
    double value, const double* knots, Py_ssize_t knot_count, bint is_categorical
) noexcept nogil:
    cdef _KnotPosition position = _KnotPosition(knot_count - 1, 0)
    cdef Py_ssize_t half, index = 0, remaining_count = knot_count - 1
    if value != value:
        return position
    while remaining_count > 1:
        half = remaining_count >> 1
        index += half if knots[index + half] <= value else 0
        remaining_count -= half
    position.index = -1 if is_categorical and knots[index] != value else index
    if not is_categorical and knots[index] < value < knots[index + 1]:
        position.fraction = (value - knots[index]) / (knots[index + 1] - knots[index])
        if not position.fraction <= 1:  # both differences overflowed
            position.fraction = 0
    return position


def add_term_effects(
    const double[:, ::1] rows, const double[::1] knots, const int64_t[::1] knot_offsets,
    const uint8_t[::1] categorical_mask, const double[:, ::1] effects, double[:, ::1] totals
):
    """Add each column's effects to each row's `totals`, in column order. A column has no knots, or at least two."""
    cdef Py_ssize_t row, column, output, start, knot_count, output_count = effects.shape[1]
    cdef _KnotPosition position
    cdef const double* lower
    cdef const double* upper
    with nogil:
        for row in range(rows.shape[0]):
            for column in range(rows.shape[1]):
                start = knot_offsets[column]
                knot_count = knot_offsets[column + 1] - start
                if knot_count == 0:
                    continue
                position = _locate_value(rows[row, column], &knots[start], knot_count, categorical_mask[column])
                if position.index < 0:
                    continue
                lower = &effects[start + position.index, 0]
                upper = lower + output_count * (position.fraction > 0)
                for output in range(output_count):
                    totals[row, output] += lower[output] + position.fraction * (upper[output] - lower[output])
