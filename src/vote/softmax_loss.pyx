# The loss of a softmax vote, and its gradient with respect to the column weights: neighborhood components analysis
# (Goldberger et al., 2004) with a diagonal matrix, and its form for regression (Weinberger and Tesauro, 2007).
#
# A neighbor's energy is the sum over the columns of weight * difference, or of weight * difference**2. Its share of the
# vote is proportional to its row weight times exp(-energy).

cimport cython
from libc.math cimport INFINITY, expf, fabsf, log
from libc.stdint cimport int64_t

cpdef enum:
    LOSS_COLUMN_MULTIPLE = 8  # the number of partial sums, which lets the compiler vectorize a sum over columns

cdef float _MIN_PROBABILITY = 0.05  # added before the logarithm, so that a mislabeled row has a bounded loss


@cython.final
cdef class SoftmaxLoss:
    """Training rows, padded with zero columns to a multiple of `LOSS_COLUMN_MULTIPLE`. Not thread-safe."""

    cdef const float[:, ::1] rows
    cdef const float[::1] max_differences  # 1 for category codes, else infinity
    cdef const float[::1] missing_differences
    cdef const float[:, ::1] targets  # class codes or standardized values
    cdef const float[::1] row_weights
    cdef bint is_classification
    cdef bint is_squared
    # For the current query, one entry for each neighbor:
    cdef float[:, ::1] summands
    cdef float[::1] shares
    cdef float[::1] energy_gradients

    def __init__(
        self, rows, max_differences, missing_differences, targets, row_weights, is_classification, is_squared,
        max_neighbor_count
    ):
        self.rows = rows
        self.max_differences = max_differences
        self.missing_differences = missing_differences
        self.targets = targets
        self.row_weights = row_weights
        self.is_classification = is_classification
        self.is_squared = is_squared
        self.summands = _np_empty((max_neighbor_count, rows.shape[1]), "float32")
        self.shares = _np_empty(max_neighbor_count, "float32")
        self.energy_gradients = _np_empty(max_neighbor_count, "float32")

    def add_gradient(
        self, const int64_t[::1] query_ids, const int64_t[:, ::1] neighbor_ids, const float[::1] weights,
        float[::1] gradient
    ):
        """Return the queries' loss, summed with their row weights, and add its gradient to `gradient`."""
        cdef Py_ssize_t query_index, i, neighbor_count = neighbor_ids.shape[1]
        cdef double loss = 0
        with nogil:
            for query_index in range(query_ids.shape[0]):
                self._compute_shares(query_ids[query_index], &neighbor_ids[query_index, 0], neighbor_count, &weights[0])
                loss += self._compute_loss(query_ids[query_index], &neighbor_ids[query_index, 0], neighbor_count)
                for i in range(neighbor_count):
                    _add_multiple(&gradient[0], &self.summands[i, 0], self.energy_gradients[i], self.rows.shape[1])
        return loss

    cdef void _compute_shares(
        self, int64_t query_id, const int64_t* neighbor_ids, Py_ssize_t neighbor_count, const float* weights
    ) noexcept nogil:
        """Fill `summands` and `shares`."""
        cdef Py_ssize_t i
        cdef float* shares = &self.shares[0]
        cdef float min_energy = INFINITY, total = 0
        for i in range(neighbor_count):
            self._compute_summands(&self.rows[query_id, 0], &self.rows[neighbor_ids[i], 0], &self.summands[i, 0])
        for i in range(neighbor_count):
            shares[i] = _compute_dot_product(&self.summands[i, 0], weights, self.rows.shape[1])
            min_energy = min(min_energy, shares[i])
        for i in range(neighbor_count):
            # The limit on the exponent avoids subnormal numbers, which are slow.
            shares[i] = self.row_weights[neighbor_ids[i]] * expf(max(min_energy - shares[i], <float> -30))
            total += shares[i]
        for i in range(neighbor_count):
            shares[i] /= total

    cdef inline void _compute_summands(self, const float* query, const float* row, float* summands) noexcept nogil:
        cdef Py_ssize_t j, column_count = self.rows.shape[1]
        cdef const float* max_differences = &self.max_differences[0]
        cdef const float* missing_differences = &self.missing_differences[0]
        cdef float difference, limit, missing_difference
        for j in range(column_count):
            difference = fabsf(row[j] - query[j])
            limit = max_differences[j]
            missing_difference = missing_differences[j]
            difference = limit if limit < difference else difference
            summands[j] = difference if difference == difference else missing_difference
        if self.is_squared:
            for j in range(column_count):
                summands[j] *= summands[j]

    cdef double _compute_loss(self, int64_t query_id, const int64_t* neighbor_ids, Py_ssize_t count) noexcept nogil:
        """Return the query's weighted loss, and fill `energy_gradients`."""
        cdef Py_ssize_t i, output
        cdef float target, mean, slope, query_weight = self.row_weights[query_id]
        cdef double loss = 0
        for i in range(count):
            self.energy_gradients[i] = 0
        for output in range(self.targets.shape[1]):
            target = self.targets[query_id, output]
            mean = 0
            for i in range(count):
                mean += self.shares[i] * self._get_vote(neighbor_ids[i], output, target)
            if self.is_classification:  # the mean is the probability of the query's class
                loss -= log(mean + _MIN_PROBABILITY)
                slope = -query_weight / (mean + _MIN_PROBABILITY)
            else:  # the mean is the residual
                loss += mean * mean
                slope = 2 * query_weight * mean
            for i in range(count):
                self.energy_gradients[i] += (
                    slope * self.shares[i] * (mean - self._get_vote(neighbor_ids[i], output, target))
                )
        return query_weight * loss

    cdef inline float _get_vote(self, int64_t row_id, Py_ssize_t output, float query_target) noexcept nogil:
        cdef float difference = self.targets[row_id, output] - query_target
        return <float> (difference == 0) if self.is_classification else difference


cdef inline float _compute_dot_product(const float* left, const float* right, Py_ssize_t count) noexcept nogil:
    cdef float sums[LOSS_COLUMN_MULTIPLE]
    cdef Py_ssize_t _, lane
    for lane in range(LOSS_COLUMN_MULTIPLE):
        sums[lane] = 0
    for _ in range(count // LOSS_COLUMN_MULTIPLE):
        for lane in range(LOSS_COLUMN_MULTIPLE):
            sums[lane] += left[lane] * right[lane]
        left += LOSS_COLUMN_MULTIPLE
        right += LOSS_COLUMN_MULTIPLE
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


cdef inline void _add_multiple(float* totals, const float* values, float factor, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        totals[j] += factor * values[j]
