# Votes with uniform weights for a single output, from a packed result to the final predictions in one call. They
# acquire the buffers of the targets once, and are immutable, so threads may share them.
#
# `predict` takes the `data` of a PackedWriter. It returns None if a query has no neighbors, which the general vote
# reports.

cimport cython
from libc.math cimport isnan
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy


@cython.final
cdef class PreparedClassVote:
    """Returns labels. `classes` has one C-contiguous array, which holds no Python objects."""

    cdef _NeighborListView buffer_owner
    cdef tuple classes
    cdef object label_dtype
    cdef const int32_t* codes
    cdef const char* labels
    cdef Py_ssize_t label_bytes
    cdef bint prefer_nearest

    def __cinit__(self, codes, tuple classes, bint prefer_nearest):
        self.buffer_owner = _NeighborListView.__new__(_NeighborListView)
        self.classes = classes
        self.label_dtype = classes[0].dtype
        self.label_bytes = classes[0].itemsize
        self.codes = <const int32_t*> self.buffer_owner.acquire_data(codes, sizeof(int32_t))
        self.labels = <const char*> self.buffer_owner.acquire_data(classes[0], self.label_bytes)
        self.prefer_nearest = prefer_nearest

    def predict(self, data):
        cdef _NeighborListView view = _create_neighbor_list_view(data, None, None)
        cdef _SummedTies ties = _view_summed_ties(view, None)
        output = _np_empty(view.query_count, self.label_dtype)
        cdef char* labels = <char*> view.acquire_data(output, self.label_bytes)
        cdef Py_ssize_t i, label_bytes = self.label_bytes
        cdef int64_t* predicted_codes = <int64_t*> malloc(view.query_count * sizeof(int64_t))
        if predicted_codes == NULL:
            raise MemoryError
        try:
            _write_modes(view, NULL, ties, self.codes, self.classes, self.prefer_nearest, predicted_codes)
            for i in range(view.query_count):
                if predicted_codes[i] < 0:
                    return None
                memcpy(labels + i * label_bytes, self.labels + predicted_codes[i] * label_bytes, label_bytes)
        finally:
            free(predicted_codes)
        return output


@cython.final
cdef class PreparedMeanVote:
    """Returns means. `values` has one column."""

    cdef _NeighborListView buffer_owner
    cdef const double* values

    def __cinit__(self, values):
        self.buffer_owner = _NeighborListView.__new__(_NeighborListView)
        self.values = <const double*> self.buffer_owner.acquire_data(values, sizeof(double))

    def predict(self, data):
        cdef _NeighborListView view = _create_neighbor_list_view(data, None, None)
        output = _np_empty(view.query_count)
        cdef double* means = <double*> view.acquire_data(output, sizeof(double))
        _write_moments(view, NULL, _view_summed_ties(view, None), self.values, 1, False, means)
        cdef Py_ssize_t i
        for i in range(view.query_count):
            if isnan(means[i]):
                return None
        return output
