# Which training rows may be neighbors of a query (faiss: IDSelector).
#
# The collector applies the whole filter, but that alone is not enough. An index prunes with the upper bounds of
# `effective_k` unrefined rows, which allows for one rejected row: the query's own. So every index must apply the
# conditions before it uses a row's upper bound; see search/candidates.pyx.

cdef enum _Relation:
    _EQUAL
    _DIFFERENT
    _EARLIER

KEY_RELATIONS = {"equal": _EQUAL, "different": _DIFFERENT, "earlier": _EARLIER}

cdef struct RowConditions:
    # What all queries of a request share.
    const uint8_t* mask  # by row id, or NULL
    Py_ssize_t key_count
    const int32_t* relations  # one for each key
    const int32_t* row_keys  # `key_count` for each row id; a negative key is a missing value

cdef struct RowFilter:
    int64_t excluded_row_id  # the query's own row in a self-query, else -1
    const RowConditions* conditions  # or NULL
    const int32_t* query_keys


cdef inline bint meets_conditions(const RowFilter* row_filter, int64_t row_id) noexcept nogil:
    """`row_filter.conditions` must not be NULL. No branch depends on the row, because it would be mispredicted."""
    cdef const RowConditions* conditions = row_filter.conditions
    cdef bint is_met = conditions.mask == NULL or conditions.mask[row_id] != 0
    cdef int32_t row_key, query_key
    cdef Py_ssize_t i
    for i in range(conditions.key_count):
        row_key = conditions.row_keys[row_id * conditions.key_count + i]
        query_key = row_filter.query_keys[i]
        is_met &= (row_key | query_key) >= 0
        if conditions.relations[i] == _EARLIER:
            is_met &= row_key < query_key
        else:
            is_met &= (row_key == query_key) == (conditions.relations[i] == _EQUAL)
    return is_met


cdef inline bint have_same_conditions(const RowFilter* first, const RowFilter* second) noexcept nogil:
    """Compare two filters of one request, whose `conditions` are not NULL."""
    cdef Py_ssize_t i
    for i in range(first.conditions.key_count):
        if first.query_keys[i] != second.query_keys[i]:
            return False
    return True


cdef inline bint is_row_allowed(RowFilter row_filter, int64_t row_id) noexcept nogil:
    if row_filter.conditions != NULL and not meets_conditions(&row_filter, row_id):
        return False
    return row_id != row_filter.excluded_row_id


cdef inline bint _allows_all_rows(RowFilter row_filter) noexcept nogil:
    return row_filter.excluded_row_id < 0 and row_filter.conditions == NULL
