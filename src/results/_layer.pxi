# From (distance, row id) pairs to results: the request, the top-k collector with its tie rule, and the output arrays.
# depends: core

include "results/neighbor_sort.pyx"
include "results/row_filter.pyx"
include "results/collector.pyx"
include "results/request.pyx"
include "results/result_buffer.pyx"
include "results/select_neighbors.pyx"
include "results/graph_edges.pyx"
include "results/unique_pairs.pyx"
