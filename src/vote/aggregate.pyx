# The weighted mode, class probabilities, mean and standard deviation of the targets of each query's neighbors.
#
# In each function `distances`, `row_ids` and `query_offsets` describe a search result, `weights` is C-contiguous with
# the shape of `row_ids` or None for uniform weights, and the targets have the shape (training rows, outputs). An entry
# at infinite distance is not a neighbor, and is never read. Other row ids, and class codes, are not bounds-checked.
#
# `summed_ties` is None, or the result's TieSums with its distance weights: `weights` without the rows' own factors. A
# summed tie replaces the neighbors at its distance, and is added after the others.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS
from libc.math cimport NAN, fma, sqrt
from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset


cdef struct _SummedTies:
    _SumTable sums  # with NULL pointers if there are none
    const double* distance_weights  # NULL if they are uniform


cdef inline _SummedTies _view_summed_ties(_NeighborListView view, summed_ties) except *:
    if summed_ties is None:
        return _SummedTies(_SumTable(NULL, NULL, NULL, NULL), NULL)
    sums, distance_weights = summed_ties
    return _SummedTies(_view_sum_table(view, sums), <const double*> view.acquire_data(distance_weights, sizeof(double)))


cdef inline int32_t _break_tie_by_nearest(
    double max_score, const double* scores, const int32_t* neighbor_codes, Py_ssize_t count, const double* distances
) noexcept nogil:
    """Return the code of the first neighbor whose class has `max_score`.

    If `distances` is not NULL, return the smallest such code among the neighbors at that neighbor's distance.
    """
    cdef Py_ssize_t nearest_index = 0
    cdef Py_ssize_t i
    while nearest_index < count - 1 and scores[neighbor_codes[nearest_index]] != max_score:
        nearest_index += 1
    cdef int32_t predicted_code = neighbor_codes[nearest_index]
    if distances == NULL:
        return predicted_code
    for i in range(nearest_index + 1, count):
        if distances[i] == distances[nearest_index] and scores[neighbor_codes[i]] == max_score:
            predicted_code = min(predicted_code, neighbor_codes[i])
    return predicted_code


cdef inline int32_t _compute_query_mode(
    const int32_t* neighbor_codes,
    const double* weights,
    Py_ssize_t count,
    bint prefer_nearest,
    const double* distances,
    double* scores,
) noexcept nogil:
    """Return the code with the largest total weight. `scores` is scratch memory with one entry per class."""
    cdef Py_ssize_t i
    cdef double max_score = 0
    cdef int32_t exclusion_mask
    cdef uint32_t predicted_code = UINT32_MAX
    # Only the scores of the neighbors' classes are cleared and read, so the cost is independent of the class count.
    for i in range(count):
        scores[neighbor_codes[i]] = 0
    for i in range(count):
        scores[neighbor_codes[i]] += weights[i] if weights else 1
        max_score = max(max_score, scores[neighbor_codes[i]])
    if prefer_nearest:
        return _break_tie_by_nearest(max_score, scores, neighbor_codes, count, distances)
    for i in range(count):
        # Branch-free: the code of a class below max_score becomes UINT32_MAX.
        exclusion_mask = -<int32_t> (scores[neighbor_codes[i]] < max_score)
        predicted_code = min(predicted_code, <uint32_t> (neighbor_codes[i] | exclusion_mask))
    return predicted_code


cdef struct _ClassEntries:
    # Scratch memory for the neighbors of one query, with one entry for each class of its summed tie.
    int32_t* codes
    double* weights
    double* distances


cdef inline Py_ssize_t _append_tied_classes(
    _ClassEntries entries, _NeighborRange neighbors, const double* weights, const _SumTable* sums, _SummedTie tie,
    Py_ssize_t first_slot, Py_ssize_t class_count,
) noexcept nogil:
    """Complete `entries`, which has the codes of `neighbors`, and return its length."""
    cdef Py_ssize_t i, code, count = neighbors.count, index = tie.start
    cdef double class_weight
    for i in range(count):
        entries.weights[i] = weights[i] if weights else 1
        entries.distances[i] = neighbors.distances[i]
    while index < tie.stop:
        code = sums.slots[index] - first_slot
        class_weight = _read_sum(sums, &index, tie.stop).high
        if 0 <= code < class_count:
            entries.codes[count] = code
            entries.weights[count] = tie.weight * class_weight
            entries.distances[count] = neighbors.distances[neighbors.count]
            count += 1
    return count


def compute_mode(
    distances, row_ids, query_offsets, weights, summed_ties, codes, tuple classes, bint is_single_output,
    bint prefer_nearest,
):
    """Return the predicted class code for each query and output, or -1 for a query with no neighbors.

    A tie goes to the smallest code, or with `prefer_nearest` to the class of the nearest neighbor. The prediction from
    a ragged result must not depend on row order, so there a tie between equidistant neighbors goes to the smallest
    code. The result is 1-D if `is_single_output`.
    """
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, query_offsets)
    cdef Py_ssize_t output_count = len(classes)
    if is_single_output:
        output = _np_empty(view.query_count, _np_int64)
    else:
        output = _np_empty((view.query_count, output_count), _np_int64)
    cdef int64_t* predicted_codes = <int64_t*> view.acquire_data(output, sizeof(int64_t))
    cdef const int32_t* code_data = <const int32_t*> view.acquire_data(codes, sizeof(int32_t))
    cdef const double* weight_data = <const double*> view.acquire_data(weights, sizeof(double))
    cdef _SummedTies ties = _view_summed_ties(view, summed_ties)
    _write_modes(view, weight_data, ties, code_data, classes, prefer_nearest, predicted_codes)
    return output


cdef int _write_modes(
    _NeighborListView view, const double* weight_data, _SummedTies ties, const int32_t* code_data, tuple classes,
    bint prefer_nearest, int64_t* predicted_codes,
) except -1:
    cdef Py_ssize_t output_count = len(classes), max_class_count = 0
    for output_classes in classes:
        max_class_count = max(max_class_count, len(output_classes))
    # One allocation holds all scratch arrays. The extra code keeps its size nonzero.
    cdef Py_ssize_t tied_capacity = 0 if ties.sums.row_counts == NULL else view.max_neighbor_count + max_class_count
    cdef Py_ssize_t double_count = max_class_count + 2 * tied_capacity
    cdef Py_ssize_t code_count = max(view.max_neighbor_count, tied_capacity) + 1
    cdef double* scores = <double*> malloc(double_count * sizeof(double) + code_count * sizeof(int32_t))
    if scores == NULL:
        raise MemoryError
    cdef _ClassEntries entries = _ClassEntries(
        <int32_t*> (scores + double_count), scores + max_class_count, scores + max_class_count + tied_capacity
    )

    cdef Py_ssize_t query_index, output_index, class_count, count, i, first_slot = 1
    cdef const double* query_weights
    cdef const double* query_distances
    cdef _NeighborRange neighbors
    cdef _SummedTie tie
    for output_index in range(output_count):
        class_count = len(classes[output_index])
        with nogil:
            for query_index in range(view.query_count):
                neighbors = view.get_range(query_index)
                if neighbors.count == 0:
                    predicted_codes[query_index * output_count + output_index] = -1
                    continue
                tie = _split_summed_tie(&ties.sums, ties.distance_weights, query_index, &neighbors)
                count = neighbors.count
                for i in range(count):
                    entries.codes[i] = code_data[neighbors.row_ids[i] * output_count + output_index]
                query_weights = weight_data + neighbors.contiguous_start if weight_data else NULL
                query_distances = neighbors.distances if view.query_offsets else NULL
                if tie.start < tie.stop:
                    count = _append_tied_classes(
                        entries, neighbors, query_weights, &ties.sums, tie, first_slot, class_count
                    )
                    query_weights, query_distances = entries.weights, entries.distances
                predicted_codes[query_index * output_count + output_index] = _compute_query_mode(
                    entries.codes, query_weights, count, prefer_nearest, query_distances, scores
                )
        first_slot += class_count
    free(scores)
    return 0


def compute_proba(distances, row_ids, query_offsets, weights, summed_ties, codes, tuple classes):
    """Return each class's fraction of each query's total weight. The outputs are concatenated along axis 1."""
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, query_offsets)
    cdef Py_ssize_t output_count = len(classes)
    cdef Py_ssize_t total_class_count = 0
    for output_classes in classes:
        total_class_count += len(output_classes)
    output = _np_zeros((view.query_count, total_class_count))
    cdef double* output_start = <double*> view.acquire_data(output, sizeof(double))
    cdef const int32_t* code_data = <const int32_t*> view.acquire_data(codes, sizeof(int32_t))
    cdef const double* weight_data = <const double*> view.acquire_data(weights, sizeof(double))
    cdef _SummedTies ties = _view_summed_ties(view, summed_ties)

    cdef Py_ssize_t output_index, class_count, query_index, row_id, slot, i, first_slot = 1
    cdef _SummedTie tie
    cdef double* proba
    cdef double weight, total_weight
    cdef _NeighborRange neighbors
    for output_index in range(output_count):
        class_count = len(classes[output_index])
        with nogil:
            for query_index in range(view.query_count):
                neighbors = view.get_range(query_index)
                tie = _split_summed_tie(&ties.sums, ties.distance_weights, query_index, &neighbors)
                proba = output_start + query_index * total_class_count
                total_weight = 0
                for i in range(neighbors.count):
                    row_id = neighbors.row_ids[i]
                    weight = weight_data[neighbors.contiguous_start + i] if weight_data else 1
                    proba[code_data[row_id * output_count + output_index]] += weight
                    total_weight += weight
                while tie.start < tie.stop:
                    slot = ties.sums.slots[tie.start]
                    weight = tie.weight * _read_sum(&ties.sums, &tie.start, tie.stop).high
                    if slot == 0:
                        total_weight += weight
                    elif 0 <= slot - first_slot < class_count:
                        proba[slot - first_slot] += weight
                if total_weight > 0:
                    for i in range(class_count):
                        proba[i] /= total_weight
        output_start += class_count
        first_slot += class_count
    return output


def has_zero_sum_row(const double[:, :] proba):
    """Return whether a row of `proba` sums to 0, which `compute_proba` gives a query with no neighbors."""
    cdef Py_ssize_t query_index, i
    cdef double total
    for query_index in range(proba.shape[0]):
        total = 0
        for i in range(proba.shape[1]):
            total += proba[query_index, i]
        if total == 0:
            return True
    return False


cdef inline double _subtract_multiple(_DoubleDouble minuend, double factor, _DoubleDouble subtrahend) noexcept nogil:
    """Return `minuend - factor * subtrahend`, with no error from cancellation."""
    return fma(-factor, subtrahend.high, minuend.high) + (minuend.low - factor * subtrahend.low)


cdef inline double _sum_squared_deviations(
    _DoubleDouble weight, _DoubleDouble total, _DoubleDouble squares, double mean
) noexcept nogil:
    """Return the sum of w (y - mean)**2, given those of w, w y and w y**2."""
    return max(_subtract_multiple(squares, mean, total) - mean * _subtract_multiple(total, mean, weight), 0.0)


def compute_mean(distances, row_ids, query_offsets, weights, summed_ties, values, bint return_std):
    """Return one column of weighted means per output, then with `return_std` one of standard deviations per output.

    Both are NaN for a query with no neighbors.
    """
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, query_offsets)
    cdef Py_buffer* value_buffer = view.acquire_buffer(values, sizeof(double), PyBUF_C_CONTIGUOUS)
    cdef Py_ssize_t output_count = value_buffer.shape[1]
    cdef Py_ssize_t column_count = 2 * output_count if return_std else output_count
    output = _np_empty((view.query_count, column_count))
    cdef double* output_data = <double*> view.acquire_data(output, sizeof(double))
    cdef const double* value_data = <const double*> value_buffer.buf
    cdef const double* weight_data = <const double*> view.acquire_data(weights, sizeof(double))
    cdef _SummedTies ties = _view_summed_ties(view, summed_ties)
    _write_moments(view, weight_data, ties, value_data, output_count, return_std, output_data)
    return output


cdef int _write_moments(
    _NeighborListView view, const double* weight_data, _SummedTies ties, const double* value_data,
    Py_ssize_t output_count, bint return_std, double* output_data,
) except -1:
    cdef Py_ssize_t column_count = 2 * output_count if return_std else output_count
    cdef size_t sum_bytes = (1 + 2 * output_count) * sizeof(_DoubleDouble)
    cdef _DoubleDouble* sums = <_DoubleDouble*> malloc(sum_bytes)  # those of a tie, by slot
    if sums == NULL:
        raise MemoryError

    cdef Py_ssize_t query_index, output_index, row_id, slot, i
    cdef bint has_neighbors, has_tie
    cdef _SummedTie tie
    cdef double* moments
    cdef double weight, total_weight, weighted_sum, mean, deviation
    cdef _NeighborRange neighbors
    with nogil:
        for query_index in range(view.query_count):
            neighbors = view.get_range(query_index)
            has_neighbors = neighbors.count > 0
            tie = _split_summed_tie(&ties.sums, ties.distance_weights, query_index, &neighbors)
            has_tie = tie.start < tie.stop
            if has_tie:
                memset(sums, 0, sum_bytes)
            while tie.start < tie.stop:
                slot = ties.sums.slots[tie.start]
                sums[slot] = _read_sum(&ties.sums, &tie.start, tie.stop)
            moments = output_data + query_index * column_count
            for output_index in range(output_count):
                total_weight = 0
                weighted_sum = 0
                for i in range(neighbors.count):
                    row_id = neighbors.row_ids[i]
                    weight = weight_data[neighbors.contiguous_start + i] if weight_data else 1
                    weighted_sum += weight * value_data[row_id * output_count + output_index]
                    total_weight += weight
                if has_tie:
                    weighted_sum += tie.weight * sums[1 + output_index].high
                    total_weight += tie.weight * sums[0].high
                mean = weighted_sum / total_weight if has_neighbors else NAN
                moments[output_index] = mean
                if not return_std:
                    continue
                weighted_sum = 0
                for i in range(neighbors.count):
                    row_id = neighbors.row_ids[i]
                    weight = weight_data[neighbors.contiguous_start + i] if weight_data else 1
                    deviation = value_data[row_id * output_count + output_index] - mean
                    weighted_sum += weight * (deviation * deviation)
                if has_tie:
                    weighted_sum += tie.weight * _sum_squared_deviations(
                        sums[0], sums[1 + output_index], sums[1 + output_count + output_index], mean
                    )
                moments[output_count + output_index] = sqrt(weighted_sum / total_weight) if has_neighbors else NAN
    free(sums)
    return 0
