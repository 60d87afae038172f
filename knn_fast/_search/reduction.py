"""Reduces each query's neighbors to one array row, a chunk of queries at a time.

A search with ties limits their number. The caller may complete the results that reach the limit. Otherwise those
queries are deferred, and each further pass raises the limit and searches fewer queries at a time.
"""

from collections.abc import Callable, Sequence

import numpy as np

from knn_fast._search.executor import SkippedQueries
from knn_fast._search.params import SearchParams
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RaggedResult,
    SearchResult,
    has_truncated_query,
    make_empty_result,
    select_queries,
)
from knn_fast._typing import Array, Int64Array, ProgressCallback

type ReduceFunc = Callable[[SearchResult], Array]
"""Maps the neighbors of some queries to an array with one row for each query. It may run on any thread."""

type CompleteFunc = Callable[[QuerySelection, SearchResult], SearchResult]
"""Prepares a chunk for the `ReduceFunc`. A query with `INITIAL_MAX_TIES` rows after the k-th may lack further ties."""

type SearchPass = Callable[[ChunkCallback, Int64Array | None, int | None], Sequence[SkippedQueries]]
"""Streams the given queries, or all, under a `max_count`. Returns those that it skipped as copies of others."""

INITIAL_MAX_TIES = 128  # neighbors after the k-th
MAX_COUNT_GROWTH = 64

_EMPTY_RESULT = make_empty_result(0, None)


def get_initial_max_count(params: SearchParams) -> int | None:
    return params.k + INITIAL_MAX_TIES if params.include_ties and params.k is not None else None


class BatchReducer:
    """Applies `reduce_func` to the neighbors of `query_count` queries."""

    def __init__(
        self,
        query_count: int,
        reduce_func: ReduceFunc,
        complete_func: CompleteFunc | None,
        progress: ProgressCallback | None,
    ) -> None:
        self._reduce_func = reduce_func
        self._complete_func = complete_func
        self._progress = progress
        empty_output = reduce_func(_EMPTY_RESULT)
        self._output = np.empty((query_count, *empty_output.shape[1:]), empty_output.dtype)
        self._max_count: int | None = None
        self._deferred: list[Int64Array] = []

    def compute_output(self, run_pass: SearchPass, params: SearchParams, row_count: int) -> Array:
        self._max_count = get_initial_max_count(params)
        copies = list(run_pass(self._reduce_chunk, None, self._max_count))
        while self._deferred:
            assert self._max_count is not None
            query_indices = np.concatenate(self._deferred)
            self._deferred.clear()
            self._max_count = min(MAX_COUNT_GROWTH * self._max_count, row_count + 1)
            copies += run_pass(self._reduce_chunk, query_indices, self._max_count)
        for skipped_indices, representatives in reversed(copies):  # a later pass may skip a representative
            self._output[skipped_indices] = self._output[representatives]
            self._report_progress(len(skipped_indices))
        return self._output

    def _reduce_chunk(self, selection: QuerySelection, result: SearchResult) -> None:
        if self._complete_func is not None:
            result = self._complete_func(selection, result)
        elif self._max_count is not None and has_truncated_query(result, self._max_count):
            assert isinstance(result, RaggedResult)
            is_truncated = np.diff(result.query_offsets) >= self._max_count
            indices = np.arange(selection.start, selection.stop) if isinstance(selection, slice) else selection
            self._deferred.append(indices[is_truncated])
            selection = indices[~is_truncated]
            result = select_queries(result, np.flatnonzero(~is_truncated))
        self._output[selection] = self._reduce_func(result)
        self._report_progress(result.query_count)

    def _report_progress(self, query_count: int) -> None:
        if self._progress is not None:
            self._progress(query_count)
