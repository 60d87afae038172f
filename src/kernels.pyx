"""All search kernels, in the order of their dependencies. Each file in variants/ compiles this once."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, asin, cos, fabs, fabsf, frexp, ldexp, pow, sin, sqrt, sqrtf
from libc.stdint cimport INT32_MAX, INT64_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset

from math import prod

import numpy as np

cdef extern from "compiler.h":
    """
    #include LANES_HEADER
    """

from lanes cimport *

include "simd/vectors.pyx"
include "rows/memory.pyx"
include "rows/matrix.pyx"
include "rows/survey.pyx"
include "rows/groups.pyx"
include "rows/samples.pyx"
include "judge/sums.pyx"
include "judge/formulas.pyx"
include "judge/judge.pyx"
include "judge/blocks.pyx"
include "stand_in/products.pyx"
include "stand_in/place.pyx"
include "collect/ranks.pyx"
include "collect/sort.pyx"
include "collect/lane_slots.pyx"
include "collect/collector.pyx"
include "collect/shortlist.pyx"
include "search/job.pyx"
include "search/together.pyx"
include "search/batch.pyx"
include "search/select.pyx"
include "index/index.pyx"
include "index/frame.pyx"
include "index/partition.pyx"
include "index/centres.pyx"
include "index/routers.pyx"
include "index/tree_layout.pyx"
include "index/tree_build.pyx"
include "index/tree_search.pyx"
include "index/tree_packet.pyx"
include "index/tree.pyx"
include "index/rotation.pyx"
include "index/scan_codes.pyx"
include "index/scan_bands.pyx"
include "index/scan_build.pyx"
include "index/scan_hits.pyx"
include "index/scan_bits.pyx"
include "index/scan_search.pyx"
include "index/scan_packet.pyx"
include "index/scan_blocks.pyx"
include "index/scan_judging.pyx"
include "index/scan.pyx"
include "sparse/terms.pyx"
include "sparse/sparse_judge.pyx"
include "sparse/segment.pyx"
include "sparse/overlap.pyx"
include "sparse/sweep.pyx"
include "sparse/sparse_index.pyx"
