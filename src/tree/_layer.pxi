# The KD-tree and ball tree: wide nodes with SIMD bounds, searched by one query at a time or by a packet of queries.
# depends: search partition

include "tree/layout.pyx"
include "tree/build.pyx"
include "tree/traversal.pyx"
include "tree/packet.pyx"
include "tree/packet_leaves.pyx"
include "tree/packet_traversal.pyx"
include "tree/float64_traversal.pyx"
include "tree/tree_index.pyx"
