# Fits an additive model by backfitting (Buja, Hastie and Tibshirani, 1989): each term in turn is fitted to the
# residuals of the others, by penalized least squares.
#
# The penalty is on the squared differences between consecutive effects of a numeric term, and on the squared effects
# of categories and of a missing value. So the normal equations are tridiagonal. Each term takes the penalty with the
# largest marginal likelihood, and is zero unless that exceeds the likelihood of a constant.

cimport cython
from libc.math cimport log
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    _PENALTY_COUNT = 10  # from _MIN_PENALTY, in steps of _PENALTY_RATIO
    _PENALTY_RATIO = 4

# Both are relative to the total row weight.
cdef double _MIN_PENALTY = 1.0 / 65536
cdef double _CONSTANT_PENALTY = 65536  # under which a term is nearly constant
cdef double _MIN_VARIANCE = 1e-12  # of the residuals of targets whose variance is about 1


@cython.final
cdef class Backfitting:
    """The state of one fit. Every column has at least two knots, and every category has one. Not thread-safe."""

    cdef const int64_t[::1] knot_offsets
    cdef const uint8_t[::1] categorical_mask
    cdef const double[::1] row_weights
    cdef double total_weight
    cdef Py_ssize_t free_output_count
    # For each column and row, its `_KnotPosition`:
    cdef int32_t[:, ::1] knot_indices
    cdef float[:, ::1] fractions
    # For each knot, its entries of the tridiagonal Gram matrix of the term's basis functions:
    cdef double[::1] diagonal
    cdef double[::1] superdiagonal
    cdef double[:, ::1] residuals  # for each output and row
    cdef double[:, ::1] effects  # for each output and knot
    # For the knots of the current term:
    cdef double[:, ::1] right_sides
    cdef double[::1] pivots
    cdef double[::1] multipliers
    cdef double[::1] solution

    def __init__(
        self, const double[:, ::1] columns, const double[::1] knots, knot_offsets, categorical_mask, residuals,
        row_weights, free_output_count, effects
    ):
        """`residuals` holds the targets, and `effects` zeros. Both are updated in place.

        `free_output_count` is the number of linearly independent outputs.
        """
        self.knot_offsets = knot_offsets
        self.categorical_mask = categorical_mask
        self.residuals = residuals
        self.row_weights = row_weights
        self.total_weight = row_weights.sum()
        self.free_output_count = free_output_count
        self.effects = effects
        self.knot_indices = _np_empty((columns.shape[0], columns.shape[1]), _np_int32)
        self.fractions = _np_empty((columns.shape[0], columns.shape[1]), "float32")
        # One extra entry lets a row at a term's last knot address the next, with a fraction of 0.
        cdef Py_ssize_t column, capacity = knots.shape[0] + 1
        self.diagonal = _np_zeros(capacity)
        self.superdiagonal = _np_zeros(capacity)
        self.right_sides = _np_empty((residuals.shape[0], capacity))
        self.pivots = _np_empty(capacity)
        self.multipliers = _np_empty(capacity)
        self.solution = _np_empty(capacity)
        with nogil:
            for column in range(columns.shape[0]):
                self._locate_rows(column, &columns[column, 0], &knots[self.knot_offsets[column]])

    def update_terms(self, double step, double min_lr_statistic, double[::1] lr_statistics):
        """Move each term by the fraction `step` toward its new fit, which is zero up to `min_lr_statistic`.

        Each term's statistic, twice the logarithm of its likelihood ratio to a constant, goes to `lr_statistics`.
        """
        cdef Py_ssize_t column, output
        cdef double variance, penalty = 0
        with nogil:
            variance = self._compute_variance()
            for column in range(lr_statistics.shape[0]):
                for output in range(self.residuals.shape[0]):
                    self._compute_right_side(column, output)
                lr_statistics[column] = self._select_penalty(column, variance, &penalty)
                if step > 0:
                    self._factorize(column, penalty)
                    for output in range(self.residuals.shape[0]):
                        self._update_term(column, output, step, lr_statistics[column] > min_lr_statistic)

    cdef inline Py_ssize_t _count_knots(self, Py_ssize_t column) noexcept nogil:
        return self.knot_offsets[column + 1] - self.knot_offsets[column]

    cdef inline Py_ssize_t _count_chained_knots(self, Py_ssize_t column) noexcept nogil:
        """Return the number of leading knots whose penalty is on their differences."""
        return 0 if self.categorical_mask[column] else self._count_knots(column) - 1

    cdef void _locate_rows(self, Py_ssize_t column, const double* values, const double* knots) noexcept nogil:
        cdef Py_ssize_t row, knot
        cdef _KnotPosition position
        cdef double fraction, weight
        for row in range(self.row_weights.shape[0]):
            position = _locate_value(values[row], knots, self._count_knots(column), self.categorical_mask[column])
            self.knot_indices[column, row] = <int32_t> position.index
            self.fractions[column, row] = <float> position.fraction
            fraction = self.fractions[column, row]
            weight = self.row_weights[row]
            knot = self.knot_offsets[column] + position.index
            self.diagonal[knot] += weight * (1 - fraction) * (1 - fraction)
            self.diagonal[knot + 1] += weight * fraction * fraction
            self.superdiagonal[knot] += weight * (1 - fraction) * fraction

    cdef double _compute_variance(self) noexcept nogil:
        """Center the residuals, and return their variance for each free output."""
        cdef Py_ssize_t output, row
        cdef double mean, total = 0
        for output in range(self.residuals.shape[0]):
            mean = 0
            for row in range(self.residuals.shape[1]):
                mean += self.row_weights[row] * self.residuals[output, row]
            mean /= self.total_weight
            for row in range(self.residuals.shape[1]):
                self.residuals[output, row] -= mean
                total += self.row_weights[row] * self.residuals[output, row] * self.residuals[output, row]
        return max(total / (self.total_weight * self.free_output_count), _MIN_VARIANCE)

    cdef void _compute_right_side(self, Py_ssize_t column, Py_ssize_t output) noexcept nogil:
        """Project the residuals of the other terms onto this term's basis functions."""
        cdef Py_ssize_t row, knot, start = self.knot_offsets[column], knot_count = self._count_knots(column)
        cdef const int32_t* knot_indices = &self.knot_indices[column, 0]
        cdef const float* fractions = &self.fractions[column, 0]
        cdef const double* residuals = &self.residuals[output, 0]
        cdef const double* row_weights = &self.row_weights[0]
        cdef const double* effects = &self.effects[output, start]
        cdef double* right_side = &self.right_sides[output, 0]
        cdef double* upper_sums = &self.solution[0]  # a separate array keeps the two stores independent
        cdef double residual
        for knot in range(knot_count):
            right_side[knot] = self.diagonal[start + knot] * effects[knot]
            upper_sums[knot] = 0
        for row in range(self.residuals.shape[1]):
            residual = row_weights[row] * residuals[row]
            right_side[knot_indices[row]] += residual
            upper_sums[knot_indices[row]] += fractions[row] * residual
        for knot in range(knot_count - 1):
            right_side[knot] += self.superdiagonal[start + knot] * effects[knot + 1] - upper_sums[knot]
            right_side[knot + 1] += self.superdiagonal[start + knot] * effects[knot] + upper_sums[knot]

    cdef double _select_penalty(self, Py_ssize_t column, double variance, double* best_penalty) noexcept nogil:
        """Return the likelihood-ratio statistic under `best_penalty`."""
        cdef Py_ssize_t index
        cdef double likelihood, best_likelihood = 0, penalty = _MIN_PENALTY * self.total_weight
        for index in range(_PENALTY_COUNT):
            likelihood = self._compute_likelihood(column, penalty, variance)
            if index == 0 or likelihood > best_likelihood:
                best_likelihood = likelihood
                best_penalty[0] = penalty
            penalty *= _PENALTY_RATIO
        return best_likelihood - self._compute_likelihood(column, _CONSTANT_PENALTY * self.total_weight, variance)

    cdef double _compute_likelihood(self, Py_ssize_t column, double penalty, double variance) noexcept nogil:
        """Return twice the logarithm of the marginal likelihood, plus a constant."""
        cdef Py_ssize_t output, knot, knot_count = self._count_knots(column)
        cdef double eliminated, explained = 0, log_determinant = 0
        self._factorize(column, penalty)
        for knot in range(knot_count):
            log_determinant += log(self.pivots[knot] / penalty)
        if not self.categorical_mask[column]:  # the mean of the chained effects is not penalized
            log_determinant += log(penalty)
        for output in range(self.residuals.shape[0]):
            eliminated = 0
            for knot in range(knot_count):
                eliminated = self.right_sides[output, knot] - self.multipliers[knot] * eliminated
                explained += eliminated * eliminated / self.pivots[knot]
        return explained / variance - self.free_output_count * log_determinant

    cdef void _factorize(self, Py_ssize_t column, double penalty) noexcept nogil:
        """Compute the LDLᵀ factors of the normal equations: `pivots` is D, and `multipliers` the subdiagonal of L."""
        cdef Py_ssize_t knot, start = self.knot_offsets[column], chained_count = self._count_chained_knots(column)
        cdef double coupling, excess = 0
        for knot in range(self._count_knots(column)):
            self.multipliers[knot] = 0
            if knot >= chained_count:
                self.pivots[knot] = self.diagonal[start + knot] + penalty
                continue
            # `excess` is the pivot without the penalty on the next difference. Unlike the usual recurrence, this one
            # does not subtract nearly equal multiples of a large penalty.
            if knot > 0:
                coupling = self.superdiagonal[start + knot - 1]
                self.multipliers[knot] = (coupling - penalty) / self.pivots[knot - 1]
                excess = (penalty * (excess + 2 * coupling) - coupling * coupling) / self.pivots[knot - 1]
            excess += self.diagonal[start + knot]
            self.pivots[knot] = excess + penalty * (knot < chained_count - 1)

    cdef void _update_term(self, Py_ssize_t column, Py_ssize_t output, double step, bint is_nonzero) noexcept nogil:
        cdef Py_ssize_t row, knot, knot_count = self._count_knots(column)
        cdef const int32_t* knot_indices = &self.knot_indices[column, 0]
        cdef const float* fractions = &self.fractions[column, 0]
        cdef double* residuals = &self.residuals[output, 0]
        cdef double* effects = &self.effects[output, self.knot_offsets[column]]
        cdef double* changes = &self.solution[0]
        cdef double value = 0
        cdef bint has_changed = False
        for knot in range(knot_count):
            value = self.right_sides[output, knot] - self.multipliers[knot] * value
            changes[knot] = value / self.pivots[knot]
        for knot in range(knot_count - 1, 0, -1):
            changes[knot - 1] -= self.multipliers[knot] * changes[knot]
        for knot in range(knot_count):
            changes[knot] = step * (is_nonzero * changes[knot] - effects[knot])
            effects[knot] += changes[knot]
            has_changed |= changes[knot] != 0
        if not has_changed:
            return
        changes[knot_count] = 0
        for row in range(self.residuals.shape[1]):
            knot = knot_indices[row]
            residuals[row] -= changes[knot] + fractions[row] * (changes[knot + 1] - changes[knot])
