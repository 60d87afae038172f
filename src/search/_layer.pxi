# Filter-and-refine search (Seidl and Kriegel, 1998), the part that all indexes share: per-query state, the pruning
# threshold, the candidate buffer, refinement, and the loop that takes a chunk of queries through a dense index.
# depends: dataset embedding results

include "search/state.pyx"
include "search/threshold.pyx"
include "search/candidates.pyx"
include "search/refine.pyx"
include "search/refine_small_k.pyx"
include "search/query_embedding.pyx"
include "search/far_queries.pyx"
include "search/fallback.pyx"
include "search/masked_scan.pyx"
include "search/chunk.pyx"
include "search/int16_codes.pyx"
include "search/nearest_row_filter.pyx"
include "search/nearest_row_scan.pyx"
include "search/dense_index.pyx"
