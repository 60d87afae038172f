# The imports that all layers share. The build defines LANES_HEADER as the header of one instruction set.

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, asin, cos, fabs, fabsf, frexp, ldexp, pow, sin, sqrt, sqrtf
from libc.stdint cimport INT32_MAX, INT64_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, qsort, realloc
from libc.string cimport memcmp, memcpy, memset

from math import prod

import numpy as np

cdef extern from "compiler.h":
    """
    #include LANES_HEADER
    """

from lanes cimport *
