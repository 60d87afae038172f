# Building blocks that do not depend on a metric: memory, matrix views, masks, hashing, counting sort and selection.
# depends: simd

include "core/memory.pyx"
include "core/matrix.pyx"
include "core/boolean_masks.pyx"
include "core/hashing.pyx"
include "core/counting_sort.pyx"
include "core/selection.pyx"
include "core/sorting_network.pyx"
