# Exact float64 distances between queries and dense rows: the refinement step of filter-and-refine.
# Every code path here gives bit-identical results, on every instruction set.
# depends: core

include "distance/summation.pyx"
include "distance/metrics.pyx"
include "distance/dense.pyx"
include "distance/blocked.pyx"
