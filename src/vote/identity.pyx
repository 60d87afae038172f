# The comparison of cache keys by identity. In Python it would cost a large part of a prediction for one query.

from cpython.tuple cimport PyTuple_GetItem


def are_items_identical(tuple first not None, tuple second not None):
    """Return whether two tuples hold the same objects. Equality would confuse 1 with True, and fail for an array."""
    cdef Py_ssize_t i, count = len(first)
    if len(second) != count:
        return False
    for i in range(count):
        if PyTuple_GetItem(first, i) != PyTuple_GetItem(second, i):
            return False
    return True
