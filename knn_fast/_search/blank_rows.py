"""A self-query that searches for its blank rows once: those that are all missing or, under cosine, all zero.

Such a row can tie with every row, so each would cost a full pass. They differ only in the row that they exclude.
"""

import numpy as np

from knn_fast._search.backends.base import Backend
from knn_fast._search.backends.dense import DenseBackend
from knn_fast._search.executor import MAX_STEP_NEIGHBORS, BatchExecutor, ExecutionOptions, SkippedQueries
from knn_fast._search.params import SearchParams
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RaggedResult,
    RectangularResult,
    SearchResult,
    SearchStats,
    exclude_rows,
    merge_results,
    select_queries,
)
from knn_fast._typing import Int64Array, ProgressCallback

MIN_BLANK_ROWS = 4
MAX_BLOCK_NEIGHBORS = MAX_STEP_NEIGHBORS // 8  # a block is copied several times


class BlankRowExecutor:
    """Has the interface of `BatchExecutor`. `row_ids` are identical rows, and `params` has a k and no restriction."""

    def __init__(
        self,
        backend: Backend,
        row_ids: Int64Array,
        params: SearchParams,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        options: ExecutionOptions,
    ) -> None:
        assert params.k is not None
        self.skipped_queries: list[SkippedQueries] = []  # stays empty
        self._row_ids = row_ids
        self._params = params
        self._progress = progress
        is_other = np.ones(len(backend.stored_row_ids), bool)
        is_other[row_ids] = False
        self._others = BatchExecutor(backend, None, params, n_jobs, progress, options._replace(is_selected=is_other))
        # One of the neighbors may be the query's own row.
        blank_options = ExecutionOptions(max_count=None if options.max_count is None else options.max_count + 1)
        blank_params = params._replace(k=params.k + 1)
        self._blank = BatchExecutor(backend, backend.get_rows(row_ids[:1]), blank_params, n_jobs, None, blank_options)

    def fill_result(self, result: RectangularResult) -> None:
        def copy_chunk(selection: QuerySelection, chunk_result: SearchResult) -> None:
            result.distances[selection] = chunk_result.distances
            result.row_ids[selection] = chunk_result.row_ids

        self._others.fill_result(result)
        self._stream_blank_rows(copy_chunk)

    def stream_results(self, chunk_callback: ChunkCallback) -> None:
        self._others.stream_results(chunk_callback)
        self._stream_blank_rows(chunk_callback)

    def add_stats(self, stats: SearchStats) -> None:
        self._others.add_stats(stats)
        self._blank.add_stats(stats)

    def _stream_blank_rows(self, chunk_callback: ChunkCallback) -> None:
        results: list[RaggedResult] = []
        self._blank.stream_results(lambda selection, result: results.append(result.to_ragged()))
        [neighbors] = results
        block_size = max(MAX_BLOCK_NEIGHBORS // len(neighbors.row_ids), 1)
        for start in range(0, len(self._row_ids), block_size):
            row_ids = self._row_ids[start : start + block_size]
            copies = select_queries(neighbors, np.zeros_like(row_ids))
            chunk_callback(row_ids, merge_results([exclude_rows(copies, row_ids)], self._params))
            if self._progress is not None:
                self._progress(len(row_ids))


def create_blank_row_executor(
    backend: Backend,
    params: SearchParams,
    n_jobs: int | None,
    progress: ProgressCallback | None,
    options: ExecutionOptions,
) -> BlankRowExecutor | None:
    """Return the executor of a self-query, or None if it has few blank rows or each query has its own conditions."""
    if not isinstance(backend, DenseBackend) or params.is_restricted or options.is_selected is not None:
        return None
    row_ids = _find_blank_rows(backend)
    if len(row_ids) < MIN_BLANK_ROWS:
        return None
    return BlankRowExecutor(backend, row_ids, params, n_jobs, progress, options)


def _find_blank_rows(backend: DenseBackend) -> Int64Array:
    rows, metric = backend.stored_rows, backend.metric_params
    positions = np.empty(0, np.int64)
    if metric.kind == "cosine":
        positions = np.flatnonzero(rows[:, 0] == 0)
        positions = positions[~rows[positions].any(axis=1)]
    elif metric.has_categorical_or_nan:
        positions = np.flatnonzero(np.isnan(rows[:, 0]))
        positions = positions[np.isnan(rows[positions]).all(axis=1)]
    return np.sort(backend.stored_row_ids[positions]).astype(np.int64)
