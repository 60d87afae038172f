# The exact sums of the targets of each query's last tie: the neighbors at its largest finite distance.
#
# For rows of weight w, slot 0 is the sum of w. For a classifier, slot 1 + c is the sum of w over the rows of class c,
# with the classes of all outputs concatenated. For a regressor with n outputs, slot 1 + i is the sum of w y for output
# i, and slot 1 + n + i is that of w y**2.

from libc.math cimport fma
from libc.stdint cimport int32_t, int64_t


cdef struct _RowTerms:
    Py_ssize_t output_count
    const int32_t* codes  # NULL for a regressor
    const int64_t* class_offsets  # of each output
    const double* values
    const double* row_weights  # or NULL
    bint has_squares

cdef struct _LargeGroups:
    # The arrays of a LargeGroups; see knn_fast/_prediction/tie_sums.py.
    const int32_t* group_indices  # NULL if there are no groups
    const int64_t* first_row_ids
    _SumTable sums

cdef struct _SummedTie:
    Py_ssize_t start, stop  # of its digits
    double weight  # from its distance


cdef inline Py_ssize_t _find_last_tie(_NeighborRange neighbors) noexcept nogil:
    """Return the index of the first neighbor at the largest finite distance."""
    cdef Py_ssize_t start = neighbors.count
    while start and neighbors.distances[start - 1] == neighbors.distances[neighbors.count - 1]:
        start -= 1
    return start


cdef inline _SummedTie _split_summed_tie(
    const _SumTable* sums, const double* distance_weights, Py_ssize_t query_index, _NeighborRange* neighbors
) noexcept nogil:
    """If the query's last tie is summed, remove it from `neighbors` and return it. If not, return no digits."""
    if sums.row_counts == NULL or sums.row_counts[query_index] == 0:
        return _SummedTie(0, 0, 0)
    neighbors.count = _find_last_tie(neighbors[0])
    cdef double weight = distance_weights[neighbors.contiguous_start + neighbors.count] if distance_weights else 1
    return _SummedTie(sums.offsets[query_index], sums.offsets[query_index + 1], weight)


cdef inline void _add_product(_SumWriter writer, int32_t slot, double first, double second) noexcept nogil:
    """Add the rounded product and its rounding error."""
    cdef double product = first * second
    writer.add_term(slot, product)
    writer.add_term(slot, fma(first, second, -product))


cdef inline void _add_row(_SumWriter writer, const _RowTerms* terms, int64_t row_id, int sign) noexcept nogil:
    cdef Py_ssize_t i, output_count = terms.output_count
    cdef double value, product, error, weight = sign * (terms.row_weights[row_id] if terms.row_weights else 1)
    writer.row_counts[writer.entry_index] += sign
    writer.add_term(0, weight)
    for i in range(output_count):
        if terms.codes:
            writer.add_term(1 + terms.class_offsets[i] + terms.codes[row_id * output_count + i], weight)
            continue
        value = terms.values[row_id * output_count + i]
        product = weight * value
        error = fma(weight, value, -product) if terms.row_weights else 0
        writer.add_term(1 + i, product)
        writer.add_term(1 + i, error)
        if terms.has_squares:  # a variance is a difference of these sums, so they need twice the precision
            _add_product(writer, 1 + output_count + i, product, value)
            writer.add_term(1 + output_count + i, error * value)


cdef inline bint _is_large_tie(
    _NeighborRange neighbors, const _LargeGroups* groups, Py_ssize_t min_count
) noexcept nogil:
    cdef Py_ssize_t i, count = neighbors.count
    if count >= min_count and neighbors.distances[count - min_count] == neighbors.distances[count - 1]:
        return True
    if groups.group_indices != NULL:
        for i in range(_find_last_tie(neighbors), count):
            if groups.group_indices[neighbors.row_ids[i]] >= 0:
                return True
    return False


cdef inline int _write_last_tie(
    _SumWriter writer, _NeighborRange neighbors, const _RowTerms* terms, const _LargeGroups* groups, int64_t own_row_id
) except -1 nogil:
    """A large group is added whole where its first row is listed. That of `own_row_id` is added without that row."""
    cdef Py_ssize_t i
    cdef int32_t group = -1, own_group = -1, pending_group = -1
    cdef bint has_own_group = False
    if groups.group_indices != NULL and own_row_id >= 0:
        own_group = groups.group_indices[own_row_id]
    for i in range(_find_last_tie(neighbors), neighbors.count):
        if groups.group_indices != NULL:
            group = groups.group_indices[neighbors.row_ids[i]]
        if group < 0:
            _add_row(writer, terms, neighbors.row_ids[i], 1)
        elif group == own_group:
            has_own_group = True
        elif groups.first_row_ids[group] == neighbors.row_ids[i]:
            if pending_group >= 0:
                writer.add_entry(&groups.sums, pending_group)
            pending_group = group
    if has_own_group:
        writer.add_entry(&groups.sums, own_group)
        _add_row(writer, terms, own_row_id, -1)
    if pending_group >= 0:
        if writer.used_count == 0:
            return writer.copy_entry(&groups.sums, pending_group)
        writer.add_entry(&groups.sums, pending_group)
    return writer.finish_entry()


def sum_last_ties(
    distances, row_ids, query_offsets, Py_ssize_t min_count, targets, tuple classes, row_weights, bint has_squares,
    large_groups, known_sums, own_row_ids,
):
    """Return the arrays of a TieSums for the last ties of at least `min_count` rows, or None if there are none.

    `targets` has class codes, or values if `classes` is None. The result may omit rows of `large_groups`, except the
    first. An entry of `known_sums` that has rows is copied. In a self-query, `own_row_ids` has each query's own row.
    Those three may be None.
    """
    cdef _NeighborListView view = _create_neighbor_list_view(distances, row_ids, query_offsets)
    cdef _LargeGroups groups
    groups.group_indices = NULL
    if large_groups is not None:
        groups.group_indices = <const int32_t*> view.acquire_data(large_groups.group_indices, sizeof(int32_t))
        groups.first_row_ids = <const int64_t*> view.acquire_data(large_groups.first_row_ids, sizeof(int64_t))
        groups.sums = _view_sum_table(view, large_groups.sums)
    cdef Py_ssize_t query_index = 0
    cdef _SumTable known = _SumTable(NULL, NULL, NULL, NULL)
    if known_sums is not None:
        known = _view_sum_table(view, known_sums)
    else:
        while query_index < view.query_count and not _is_large_tie(view.get_range(query_index), &groups, min_count):
            query_index += 1
        if query_index == view.query_count:
            return None

    cdef _RowTerms terms = _RowTerms(targets.shape[1], NULL, NULL, NULL, NULL, has_squares)
    cdef Py_ssize_t i, slot_count = 1 + 2 * terms.output_count
    terms.row_weights = <const double*> view.acquire_data(row_weights, sizeof(double))
    if classes is None:
        terms.values = <const double*> view.acquire_data(targets, sizeof(double))
    else:
        class_offsets = _np_zeros(terms.output_count + 1, _np_int64)
        for i in range(terms.output_count):
            class_offsets[i + 1] = class_offsets[i] + len(classes[i])
        terms.codes = <const int32_t*> view.acquire_data(targets, sizeof(int32_t))
        terms.class_offsets = <const int64_t*> view.acquire_data(class_offsets, sizeof(int64_t))
        slot_count = 1 + terms.class_offsets[terms.output_count]
    cdef const int64_t* own_ids = <const int64_t*> view.acquire_data(own_row_ids, sizeof(int64_t))
    cdef _SumWriter writer = _SumWriter(view.query_count, slot_count)
    cdef _NeighborRange neighbors
    with nogil:
        for query_index in range(view.query_count):
            neighbors = view.get_range(query_index)
            if known.row_counts and known.row_counts[query_index]:
                writer.copy_entry(&known, query_index)
            elif _is_large_tie(neighbors, &groups, min_count):
                _write_last_tie(writer, neighbors, &terms, &groups, own_ids[query_index] if own_ids else -1)
            else:
                writer.finish_entry()
    return writer.get_arrays()
