"""Counts of neighbors. Each chunk of a radius search is reduced and then discarded, so memory is bounded."""

from threading import Lock

import numpy as np

from knn_fast._search import RaggedResult
from knn_fast._typing import Array, Float64Array, Int64Array
from knn_fast.spatial._point_set import PointSet, SearchOptions, repeat_query_indices

SAMPLE_QUERY_COUNT = 64
MAX_SEPARATE_EDGES = 16
MIN_NEIGHBORS_PER_SEPARATE_EDGE = 100  # refining these costs about as much as one more counting search
MAX_COMPARED_EDGES = 24  # beyond this, one sort is faster than a pass for each edge
MAX_HISTOGRAM_CELLS = 1 << 21  # queries times bins in one block of a weighted count


def count_per_bin(point_set: PointSet, queries: Float64Array, edges: Float64Array, options: SearchOptions) -> Array:
    """Return the number of pairs with a distance in (edges[i - 1], edges[i]]. The first bin has no lower edge."""
    cumulative_counts = np.zeros(len(edges), np.int64)
    if not (edges >= 0).any():
        return cumulative_counts
    if _should_count_each_edge(point_set, queries, edges, options):
        for position in np.flatnonzero(edges >= 0):
            cumulative_counts[position] = point_set.count_within(queries, float(edges[position]), options).sum()
        return np.diff(cumulative_counts, prepend=0)
    lock = Lock()

    def add_chunk(_: Int64Array, neighbors: RaggedResult) -> None:
        distances = neighbors.distances
        if len(edges) <= MAX_COMPARED_EDGES:
            counts = np.array([*(np.count_nonzero(distances <= edge) for edge in edges[:-1]), len(distances)])
        else:
            counts = np.sort(distances).searchsorted(edges, side="right")
        with lock:
            cumulative_counts[:] += counts

    point_set.stream_within(queries, float(edges[-1]), add_chunk, options)
    return np.diff(cumulative_counts, prepend=0)


def sum_weights_per_bin(
    point_set: PointSet,
    queries: Float64Array,
    edges: Float64Array,
    query_weights: Float64Array,
    row_weights: Float64Array,
    options: SearchOptions,
) -> Float64Array:
    """`count_per_bin`, in which a pair counts as the product of its two weights.

    Each query has its own histogram, and those are added in query order. So the rounding does not depend on threads.
    """
    bin_count = len(edges)
    totals = np.zeros(bin_count)
    if not (edges >= 0).any():
        return totals

    def sum_block(block: slice) -> Float64Array:
        histograms = np.zeros((len(queries[block]), bin_count))

        def add_chunk(query_indices: Int64Array, neighbors: RaggedResult) -> None:
            cell_count = len(query_indices) * bin_count
            cells = repeat_query_indices(np.arange(0, cell_count, bin_count), neighbors)
            cells += edges.searchsorted(neighbors.distances)
            sums = np.bincount(cells, row_weights[neighbors.row_ids], cell_count)
            histograms[query_indices] += sums.reshape(-1, bin_count)

        point_set.stream_within(queries[block], float(edges[-1]), add_chunk, options, is_sorted=True)
        histograms *= query_weights[block, np.newaxis]
        return np.asarray(histograms.sum(axis=0))

    block_size = max(MAX_HISTOGRAM_CELLS // bin_count, 1)
    for start in range(0, len(queries), block_size):
        totals += sum_block(slice(start, start + block_size))
    return totals


def _should_count_each_edge(
    point_set: PointSet, queries: Float64Array, edges: Float64Array, options: SearchOptions
) -> bool:
    """A search for one edge refines only the rows near it. One search for all edges refines every neighbor."""
    if len(edges) == 1:
        return True
    counts_by_bounds = options.p in {1, 2} and edges[-1] < point_set.box.min_ambiguous_distance
    if not counts_by_bounds or len(edges) > MAX_SEPARATE_EDGES or len(queries) <= SAMPLE_QUERY_COUNT:
        return False
    sample = np.ascontiguousarray(queries[:: len(queries) // SAMPLE_QUERY_COUNT])
    mean_count = point_set.count_within(sample, float(edges[-1]), options).mean()
    return bool(mean_count >= MIN_NEIGHBORS_PER_SEPARATE_EDGE * len(edges))
