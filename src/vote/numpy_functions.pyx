# The NumPy objects that this layer uses. They are C globals, because a lookup in the module's dict is a measurable
# part of a vote on one query.

import numpy

cdef object _np_ascontiguousarray = numpy.ascontiguousarray
cdef object _np_empty = numpy.empty
cdef object _np_zeros = numpy.zeros
cdef object _np_int32 = numpy.dtype(numpy.int32)
cdef object _np_int64 = numpy.dtype(numpy.int64)
