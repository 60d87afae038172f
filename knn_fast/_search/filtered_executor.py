"""Runs a batch of queries under a row filter, by sending each query to a backend that has all its qualifying rows."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.backends.base import Backend
from knn_fast._search.blank_rows import BlankRowExecutor, create_blank_row_executor
from knn_fast._search.direct_executor import DirectExecutor, create_direct_executor
from knn_fast._search.executor import (
    DEFAULT_OPTIONS,
    MIN_PARALLEL_COST_NS,
    BatchExecutor,
    ExecutionOptions,
    SkippedQueries,
)
from knn_fast._search.params import SearchParams
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RectangularResult,
    SearchResult,
    SearchStats,
    make_empty_result,
)
from knn_fast._search.row_blocks import NO_BLOCK, QueryRanges
from knn_fast._search.subsets import NOT_IN_FOREST, BlockIndexes, get_block_indexes
from knn_fast._typing import Int32Array, Int64Array, Matrix, ProgressCallback
from knn_fast._utils.threads import run_tasks

MAX_SERIAL_TASK_COST_NS = 20_000_000  # a longer task uses all threads, and can be interrupted on each of them
MAX_EMPTY_CHUNK_SIZE = 4096
_LEVEL_BITS = 5


class _Task(NamedTuple):
    """Queries that search one backend."""

    get_backend: Callable[[int | None], Backend]
    """Takes `n_jobs`, because it may build the backend."""
    query_indices: Int64Array | None
    """None stands for the whole batch."""
    cost_ns: float = np.inf
    root_partitions: Int32Array | None = None
    """For a forest, the tree of each query of the batch."""


class FilteredExecutor:
    """Has the interface of `BatchExecutor`, and runs one of those for each backend."""

    def __init__(
        self,
        backend: Backend,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        options: ExecutionOptions,
        indexes: BlockIndexes,
    ) -> None:
        self.skipped_queries: list[SkippedQueries] = []  # stays empty
        self._backend = backend
        self._queries = queries
        self._params = params
        self._n_jobs = n_jobs
        self._progress = progress
        self._max_count = options.max_count
        self._query_count = len(backend.stored_row_ids) if queries is None else queries.shape[0]
        self._requests: list[list[kernels.KernelRequest]] = []  # not the executors, which hold copies of queries

        assert params.row_filter is not None
        self._row_filter = params.row_filter
        self._are_subsets_masked = indexes.is_masked
        ranges = indexes.blocks.locate_queries(self._get_query_keys())
        is_pending = np.ones(self._query_count, bool) if options.is_selected is None else options.is_selected
        has_rows = ranges.blocks != NO_BLOCK
        self._empty_indices = np.flatnonzero(is_pending & ~has_rows)
        self._tasks = self._list_tasks(indexes, ranges, np.flatnonzero(is_pending & has_rows))
        if queries is not None and not (self._tasks and self._tasks[0].query_indices is None):
            backend.validate_queries(queries)  # a task would report an invalid query's index in its own part

    def fill_result(self, result: RectangularResult) -> None:
        """Write each query's k entries to its row of `result`."""

        def copy_chunk(selection: QuerySelection, chunk_result: SearchResult) -> None:
            result.distances[selection] = chunk_result.distances
            result.row_ids[selection] = chunk_result.row_ids

        def run_task(task: _Task, executor: BatchExecutor) -> None:
            if self._has_batch_indices(task):
                executor.fill_result(result)
            else:
                self._stream_task(copy_chunk, task, executor)

        self._stream_empty_results(copy_chunk)
        self._run_tasks(run_task)

    def stream_results(self, chunk_callback: ChunkCallback) -> None:
        """Pass each chunk's result to `chunk_callback`, on the thread that computed it."""
        self._stream_empty_results(chunk_callback)
        self._run_tasks(partial(self._stream_task, chunk_callback))

    def add_stats(self, stats: SearchStats) -> None:
        for request in chain.from_iterable(self._requests):
            stats.add_request(request)

    def _get_query_keys(self) -> Int32Array:
        row_keys, query_keys = self._row_filter.row_keys, self._row_filter.query_keys
        if row_keys is None:
            return np.empty((self._query_count, 0), np.int32)
        return row_keys.keys if query_keys is None else query_keys

    def _list_tasks(self, indexes: BlockIndexes, ranges: QueryRanges, query_indices: Int64Array) -> list[_Task]:
        tasks = []
        forest = indexes.get_forest(self._backend, self._n_jobs)
        if forest is not None:
            partitions = forest.partition_by_block[ranges.blocks]
            is_in_forest = partitions[query_indices] != NOT_IN_FOREST
            if is_in_forest.any():
                selection = self._simplify_selection(query_indices[is_in_forest])
                tasks.append(_Task(lambda n_jobs: forest.backend, selection, root_partitions=partitions))
            query_indices = query_indices[~is_in_forest]
        if len(query_indices) == 0:
            return tasks

        prefixes = (ranges.blocks[query_indices].astype(np.int64) << _LEVEL_BITS) | ranges.levels[query_indices]
        order = np.argsort(prefixes, kind="stable")
        query_cost_ns = self._backend.estimate_query_cost(self._params.k)
        for indices in np.split(query_indices[order], np.flatnonzero(np.diff(prefixes[order])) + 1):
            block, level = int(ranges.blocks[indices[0]]), int(ranges.levels[indices[0]])
            row_count = indexes.blocks.count_rows(block, level)
            cost_ns = len(indices) * query_cost_ns * (row_count / self._backend.eligible_count) ** 0.5
            get_backend = partial(indexes.get_backend, self._backend, block, level)
            tasks.append(_Task(get_backend, self._simplify_selection(indices), cost_ns))
        return tasks

    def _simplify_selection(self, query_indices: Int64Array) -> Int64Array | None:
        return None if len(query_indices) == self._query_count else query_indices

    def _has_batch_indices(self, task: _Task) -> bool:
        """Return whether the task's executor refers to queries by their indices in the whole batch."""
        return task.query_indices is None or self._queries is None

    def _run_tasks(self, run_task: Callable[[_Task, BatchExecutor], None]) -> None:
        """Run each long task on all threads, and the short ones concurrently."""
        short_tasks = []
        for task in self._tasks:
            if task.cost_ns > MAX_SERIAL_TASK_COST_NS or len(self._tasks) == 1:
                run_task(task, self._create_executor(task, self._n_jobs))
            else:
                short_tasks.append(task)

        def run_short_task(task_index: int) -> None:
            task = short_tasks[task_index]
            run_task(task, self._create_executor(task, 1))

        is_parallel = sum(task.cost_ns for task in short_tasks) > MIN_PARALLEL_COST_NS
        run_tasks(run_short_task, len(short_tasks), self._n_jobs if is_parallel else 1)

    def _create_executor(self, task: _Task, n_jobs: int | None) -> BatchExecutor:
        parent, backend = self._backend, task.get_backend(n_jobs)
        queries, params, indices = self._queries, self._params, task.query_indices
        query_row_ids = None
        if queries is None and indices is None:
            if backend is not parent:
                queries, query_row_ids = parent.stored_rows, parent.stored_row_ids
                indices = query_row_ids.astype(np.int64)
        elif queries is None:
            assert indices is not None
            queries, query_row_ids = parent.get_rows(indices), indices.astype(np.int32)
        elif indices is not None:
            queries = queries[indices]

        row_filter, root_partitions = self._row_filter, task.root_partitions
        if self._are_subsets_masked and backend is not parent:  # every row of the subset passes the mask
            row_filter = row_filter._replace(mask=None)
            params = params._replace(row_filter=row_filter)
        if indices is not None:
            params = params.select_queries(indices)
            root_partitions = None if root_partitions is None else root_partitions[indices]
        options = ExecutionOptions(
            max_count=self._max_count, query_row_ids=query_row_ids, root_partitions=root_partitions
        )
        executor = BatchExecutor(backend, queries, params, n_jobs, self._progress, options)
        self._requests.append(executor.requests)
        return executor

    def _stream_task(self, chunk_callback: ChunkCallback, task: _Task, executor: BatchExecutor) -> None:
        def forward_chunk(selection: QuerySelection, result: SearchResult) -> None:
            assert task.query_indices is not None
            chunk_callback(task.query_indices[selection], result)

        executor.stream_results(chunk_callback if self._has_batch_indices(task) else forward_chunk)

    def _stream_empty_results(self, chunk_callback: ChunkCallback) -> None:
        for start in range(0, len(self._empty_indices), MAX_EMPTY_CHUNK_SIZE):
            indices = self._empty_indices[start : start + MAX_EMPTY_CHUNK_SIZE]
            chunk_callback(indices, make_empty_result(len(indices), self._params.fixed_neighbor_count))
            if self._progress is not None:
                self._progress(len(indices))


type Executor = BatchExecutor | FilteredExecutor | DirectExecutor | BlankRowExecutor


def create_executor(
    backend: Backend,
    queries: Matrix | None,
    params: SearchParams,
    n_jobs: int | None,
    progress: ProgressCallback | None,
    options: ExecutionOptions = DEFAULT_OPTIONS,
) -> Executor:
    """Return the executor of a batch. The arguments are those of `BatchExecutor`."""
    if params.row_filter is not None:
        query_count = len(backend.stored_row_ids) if queries is None else queries.shape[0]
        indexes = get_block_indexes(backend, params.row_filter, params.k, query_count) if query_count else None
        if indexes is not None:
            return FilteredExecutor(backend, queries, params, n_jobs, progress, options, indexes)
        direct_executor = create_direct_executor(backend, queries, params, n_jobs, progress, options)
        if direct_executor is not None:
            return direct_executor
    elif queries is None:
        blank_row_executor = create_blank_row_executor(backend, params, n_jobs, progress, options)
        if blank_row_executor is not None:
            return blank_row_executor
    return BatchExecutor(backend, queries, params, n_jobs, progress, options)
