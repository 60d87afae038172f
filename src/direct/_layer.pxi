# The direct scan: a filter without an index, for a batch that is too small to amortize one. It reads the rows in place,
# one tile at a time, for all queries of a group. direct_scan.pyx is the interface.
# depends: search

include "direct/tiles.pyx"
include "direct/blocks.pyx"
include "direct/filter.pyx"
include "direct/direct_scan.pyx"
