"""Runs a batch of queries on every segment, and merges the results through the collector."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from knn_fast._search.duplicates import find_distinct_rows
from knn_fast._search.executor import (
    INITIAL_RAGGED_STEP,
    MAX_RAGGED_STEP_GROWTH,
    MAX_STEP_NEIGHBORS,
    SkippedQueries,
)
from knn_fast._search.params import SearchParams
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RaggedResult,
    SearchResult,
    SearchStats,
    exclude_rows,
    merge_results,
)
from knn_fast._search.segments import Segment
from knn_fast._typing import Float64Array, Int64Array, Matrix, ProgressCallback

MIN_BOUNDED_QUERIES = 64  # fewer are faster without a radius, on the path for small batches
TARGET_BLOCK_NEIGHBORS = 1 << 19


class SegmentedExecutor:
    """Searches for `queries`. `params` must be validated, and must have any query keys.

    In a self-query, `query_row_ids` has the row that each query excludes.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        queries: Matrix,
        params: SearchParams,
        query_row_ids: Int64Array | None,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        stats: SearchStats | None = None,
    ) -> None:
        self.query_count = int(queries.shape[0])
        self._segments = [segment for segment in segments if segment.eligible_count]
        self._filters = [segment.translate_filter(params.row_filter) for segment in self._segments]
        self._queries = queries
        self._params = params
        self._query_row_ids = query_row_ids
        self._n_jobs = n_jobs
        self._progress = progress
        self._stats = stats

    def stream_results(
        self, chunk_callback: ChunkCallback, query_indices: Int64Array | None = None, max_count: int | None = None
    ) -> None:
        """Search for all queries, or for `query_indices`, in blocks of bounded memory. It reports no progress."""
        count = self.query_count if query_indices is None else len(query_indices)
        k = self._params.k
        is_size_unknown = k is None or (self._params.include_ties and max_count is None)
        if is_size_unknown or k is None:
            step = INITIAL_RAGGED_STEP
        else:
            step = max(TARGET_BLOCK_NEIGHBORS // k if max_count is None else MAX_STEP_NEIGHBORS // max_count, 1)
        if query_indices is None and step < count:  # a block would report an invalid query's index in that block
            self._segments[0].index.validate_queries(self._queries)
        start = 0
        while start < count:
            block = slice(start, min(start + step, count))
            selection = block if query_indices is None else query_indices[block]
            result = self.search_block(selection, max_count)
            if is_size_unknown:
                target_step = TARGET_BLOCK_NEIGHBORS * step // (result.row_ids.size + 1)
                step = max(min(target_step, MAX_RAGGED_STEP_GROWTH * step), 1)
            chunk_callback(selection, result)
            start = block.stop

    def run_pass(
        self, chunk_callback: ChunkCallback, query_indices: Int64Array | None, max_count: int | None
    ) -> list[SkippedQueries]:
        """A `SearchPass`. Only deferred queries are expensive enough to look for identical ones."""
        params = self._params
        has_query_keys = params.row_filter is not None and params.row_filter.query_keys is not None
        has_own_params = has_query_keys or isinstance(params.radius, np.ndarray) or self._query_row_ids is not None
        if query_indices is None or has_own_params:
            self.stream_results(chunk_callback, query_indices, max_count)
            return []
        first_indices, groups = find_distinct_rows(self._queries[query_indices])
        self.stream_results(chunk_callback, query_indices[first_indices], max_count)
        representatives = query_indices[first_indices[groups]]
        is_skipped = representatives != query_indices
        return [SkippedQueries(query_indices[is_skipped], representatives[is_skipped])]

    def search_block(self, selection: QuerySelection, max_count: int | None = None) -> SearchResult:
        """Return the neighbors of some queries. A query with `max_count` or more may lack some of its ties."""
        params = self._params
        is_whole_batch = isinstance(selection, slice) and selection.stop - selection.start == self.query_count
        queries = self._queries if is_whole_batch else self._queries[selection]
        radius = params.radius[selection] if isinstance(params.radius, np.ndarray) else params.radius
        k = params.k
        if self._query_row_ids is not None:  # one of the neighbors may be the query's own row
            k = None if k is None else k + 1
            max_count = None if max_count is None else max_count + 1
        if k is not None and not params.include_ties:  # the executor takes small steps unless it knows a limit
            max_count = k + 1

        results: list[SearchResult] = []
        for segment, row_filter in zip(self._segments, self._filters, strict=True):
            if len(results) == 1 and k is not None and queries.shape[0] >= MIN_BOUNDED_QUERIES:
                radius = _get_kth_distances(results[0].to_ragged(), k, radius)  # the first segment is the largest
            if row_filter is not None and row_filter.query_keys is not None:
                row_filter = row_filter._replace(query_keys=row_filter.query_keys[selection])
            segment_k = None if k is None else min(k, segment.eligible_count)
            segment_params = SearchParams(segment_k, radius, params.include_ties, row_filter)
            if 0 < params.large_group_size <= segment.index.max_group_size:
                segment_params = segment_params._replace(large_group_size=params.large_group_size)
            if params.flush_callback is not None:
                flush_callback = partial(_flush_segment_rows, params.flush_callback, segment)
                segment_params = segment_params._replace(flush_callback=flush_callback)
            result = segment.index.search(queries, segment_params, self._n_jobs, None, self._stats, max_count)
            result.row_ids[...] = segment.row_ids.take(result.row_ids)
            results.append(result)
        if self._query_row_ids is not None:
            results = [exclude_rows(result.to_ragged(), self._query_row_ids[selection]) for result in results]
        return merge_results(results, params)

    def report_progress(self, query_count: int) -> None:
        if self._progress is not None:
            self._progress(query_count)


def _flush_segment_rows(
    flush_callback: Callable[[Float64Array, Int64Array], None],
    segment: Segment,
    distances: Float64Array,
    positions: Int64Array,
) -> None:
    flush_callback(distances, segment.row_ids.take(positions))


def _get_kth_distances(result: RaggedResult, k: int, radius: float | Float64Array | None) -> Float64Array:
    """Return each query's k-th distance, or its `radius` if it has fewer neighbors. A farther row is no neighbor."""
    bounds = np.full(result.query_count, np.inf if radius is None else radius)
    has_k_neighbors = np.diff(result.query_offsets) >= k
    bounds[has_k_neighbors] = result.distances[result.query_offsets[:-1][has_k_neighbors] + (k - 1)]
    return bounds
