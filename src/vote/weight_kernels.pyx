# Neighbor weights from distances: inverse distance weighting (Shepard, 1968), softmax, and the smoothing kernels of
# Nadaraya-Watson regression. Each query's distances are in ascending order. Only the ratios of its weights matter.

from libc.math cimport exp, frexp, ldexp
from libc.stdint cimport int64_t

cdef enum:
    _MAX_RESCALE_EXPONENT = 1000  # keeps the rescaling factor finite when the nearest distance is subnormal


# The member names, in lower case, are the public values of the `weights` parameter.
cpdef enum WeightKernel:
    DISTANCE, INVERSE_SQUARE, TRIANGULAR, EPANECHNIKOV, GAUSSIAN, SOFTMAX, ADJUSTED


cdef void _compute_inverse_weights(
    const double* distances, Py_ssize_t count, bint is_squared, double* weights
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int exponent
    cdef double rescale_factor, distance
    if distances[0] <= 0:  # exact matches get all the weight
        for i in range(count):
            weights[i] = distances[i] <= 0
        return
    # Multiplying by a power of two brings the nearest distance close to 1. No weight overflows, and the ratios are
    # bit-identical to those of 1 / distance.
    frexp(distances[0], &exponent)
    rescale_factor = ldexp(1, min(-exponent, <int> _MAX_RESCALE_EXPONENT))
    for i in range(count):
        distance = distances[i] * rescale_factor
        weights[i] = 1 / (distance * distance if is_squared else distance)


cdef void _compute_smoothing_weights(
    const double* distances, Py_ssize_t count, Py_ssize_t total_count, WeightKernel kernel, double radius,
    double* weights,
) noexcept nogil:
    """`total_count` includes the rows of a summed tie that `distances` omits."""
    cdef Py_ssize_t i
    cdef double scaled_distance
    # Without a radius, the bandwidth slightly exceeds the largest distance, so that every neighbor has nonzero weight.
    cdef double bandwidth = radius if radius > 0 else distances[count - 1] * (1 + 1.0 / total_count)
    for i in range(count):
        # If all distances are 0, or all are on the radius boundary, the weights are equal.
        scaled_distance = distances[i] / bandwidth if distances[0] < bandwidth else 0
        if kernel == TRIANGULAR:
            weights[i] = 1 - scaled_distance
        elif kernel == EPANECHNIKOV:
            weights[i] = 1 - scaled_distance * scaled_distance
        elif kernel == ADJUSTED:
            weights[i] = (1 - scaled_distance) * (1 - scaled_distance)
        else:
            weights[i] = exp(-0.5 * (scaled_distance * scaled_distance))


cdef void _compute_softmax_weights(
    const double* distances, Py_ssize_t count, double temperature, double* weights
) noexcept nogil:
    """The nearest neighbor gets the weight 1, so no weight overflows, and their sum cannot underflow."""
    cdef Py_ssize_t i
    for i in range(count):
        weights[i] = exp((distances[0] - distances[i]) / temperature)


def compute_kernel_weights(
    distances, query_offsets, WeightKernel kernel, double radius, double temperature=1, tie_counts=None
):
    """Return a weight for each of `distances`. `radius` is the bandwidth, or 0 to derive one for each query.

    `tie_counts` is the `row_counts` of the result's TieSums, if it has any.
    """
    cdef _NeighborListView view = _create_neighbor_list_view(distances, None, query_offsets)
    output = _np_empty(view.max_neighbor_count if type(distances) is bytearray else distances.shape)
    cdef double* output_data = <double*> view.acquire_data(output, sizeof(double))
    cdef const int64_t* tie_count_data = <const int64_t*> view.acquire_data(tie_counts, sizeof(int64_t))
    cdef Py_ssize_t query_index, i, total_count
    cdef _NeighborRange neighbors
    cdef double* weights
    with nogil:
        for query_index in range(view.query_count):
            neighbors = view.get_range(query_index)
            weights = output_data + neighbors.contiguous_start
            for i in range(neighbors.count, neighbors.padded_count):
                weights[i] = 0
            if neighbors.count == 0:
                continue
            if neighbors.distances[0] < 0 and kernel != SOFTMAX:
                with gil:
                    raise ValueError("Distances are negative, so weights must be 'softmax', 'uniform' or a function.")
            if kernel == SOFTMAX:
                _compute_softmax_weights(neighbors.distances, neighbors.count, temperature, weights)
            elif kernel == DISTANCE or kernel == INVERSE_SQUARE:
                _compute_inverse_weights(neighbors.distances, neighbors.count, kernel == INVERSE_SQUARE, weights)
            else:
                total_count = neighbors.count
                if tie_count_data and tie_count_data[query_index]:
                    total_count = _find_last_tie(neighbors) + tie_count_data[query_index]
                _compute_smoothing_weights(neighbors.distances, neighbors.count, total_count, kernel, radius, weights)
    return output
