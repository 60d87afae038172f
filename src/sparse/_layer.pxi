# The sparse index: an inverted index over CSR rows. Term-at-a-time scoring bounds every row's distance from below, and
# the rows that pass are refined with distances that are bit-identical to the dense ones.
# depends: search

include "sparse/csr.pyx"
include "sparse/distance.pyx"
include "sparse/segment.pyx"
include "sparse/scoring.pyx"
include "sparse/sorted_block.pyx"
include "sparse/disjoint.pyx"
include "sparse/filter.pyx"
include "sparse/passes.pyx"
include "sparse/tied_rows.pyx"
include "sparse/sparse_index.pyx"
