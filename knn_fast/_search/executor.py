"""Runs one batch of queries on threads.

A batch is split into windows, which bound the memory for converted and sorted queries. A window is split into chunks,
each of which one thread searches. A batch with few queries is instead parallelized over stripes of the training rows.

    backend      The index structure that is searched, such as a tree or a quantized scan.
    stripe       One thread's share of the training rows.
    step         The queries of a chunk that one call of the chunk callback receives.
    group        The queries that share one pass over the index.
    partition    A region of the index, such as an inverted list. Queries are sorted by partition, for locality.
    request      The kernels' copy of the search parameters for one window, with its counters and cancellation flag.
    self-query   The queries are the training rows, and each excludes itself, as in `kneighbors(X=None)`.
    row id       A row's index in the training data. The backend stores the rows in another order.
    ragged       With a variable number of neighbors for each query, as in CSR. The opposite is rectangular.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.arithmetic import ceil_div
from knn_fast._search.backends.base import Backend, QueryChunk, QueryWindow
from knn_fast._search.counting_sort import sort_by_key
from knn_fast._search.params import SearchParams
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RectangularResult,
    SearchResult,
    SearchStats,
    collect_result,
    merge_results,
)
from knn_fast._typing import BoolArray, Float64Array, Int32Array, Int64Array, Matrix, ProgressCallback
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.threads import get_thread_count, run_tasks

MIN_PARALLEL_COST_NS = 200_000  # for less work, waking a thread saves no time
MIN_QUERIES_PER_THREAD = 32  # with fewer, threads split the training rows if the backend allows it

WINDOW_BYTES_PER_THREAD = 12 << 20
WINDOW_BYTES_PER_QUERY = 12  # its partition, sort key and position in the order
# A private window is sorted and searched by one thread. The sizes are multiples of `Backend.min_window_size`.
MIN_PRIVATE_WINDOWS_PER_THREAD = 2
TARGET_PRIVATE_WINDOW_SIZE = 4
MAX_PRIVATE_WINDOW_SIZE = 6

MAX_CHUNKS_PER_THREAD = 4  # for load balancing; the memory limit can require more
MAX_CHUNK_BYTES = 18 << 20  # of kernel working memory, which the next five constants estimate
WORKING_BYTES_PER_QUERY = 4096
WORKING_BYTES_PER_NEIGHBOR = 200
WORKING_BYTES_PER_COLUMN = 32
MAX_WORKING_COLUMNS = 1 << 14
ASSUMED_RADIUS_NEIGHBORS = 32
MAX_CHUNK_NEIGHBORS = 1 << 16  # a chunk's result is still in the cache when the callback reads it

TARGET_RAGGED_NEIGHBORS = 1 << 17  # in one call of the chunk callback
INITIAL_RAGGED_STEP = 16  # queries
MAX_RAGGED_STEP_GROWTH = 8
MAX_STEP_NEIGHBORS = 1 << 21  # in one call of the chunk callback, if every query reaches `max_count`

MIN_MERGED_WINDOW_SIZE = 4  # in a smaller window, identical queries are not looked for
MAX_SKIPPED_PER_SORTED_QUERY = 64  # assigning all of a window's queries saves no time if few are searched

type _ChunkTask = Callable[[QueryWindow, QueryChunk], None]


class ExecutionOptions(NamedTuple):
    is_selected: BoolArray | None = None
    """Which queries to search, by query index, or by row id in a self-query. None selects all."""
    max_count: int | None = None
    """With `include_ties`, a result with at least this many neighbors may lack some of its ties."""
    merges_identical: bool = False
    """Search only one of several identical queries. The others are listed in `skipped_queries`."""
    query_row_ids: Int32Array | None = None
    """The queries are these training rows. As in a self-query, each excludes itself and is identified by its row id."""
    root_partitions: Int32Array | None = None
    """If the backend holds several independent trees, the one that each query searches."""
    is_sorted: bool = True
    """If False, a radius search may return each query's neighbors in any order."""
    interior_counts: Int64Array | None = None
    """In an unsorted search, receives for each query the number of neighbors that were counted and not returned."""


class SkippedQueries(NamedTuple):
    query_indices: Int64Array
    representatives: Int64Array
    """For each of `query_indices`, the identical query that was searched."""


DEFAULT_OPTIONS = ExecutionOptions()


class BatchExecutor:
    """Searches for `queries`, or for the training rows if that is None. `params` must already be validated."""

    def __init__(
        self,
        backend: Backend,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        options: ExecutionOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.skipped_queries: list[SkippedQueries] = []
        self._options = options
        self._backend = backend
        self._params = params
        self._progress = progress
        self._is_self_query = queries is None
        self._queries: Matrix = backend.stored_rows if queries is None else queries
        self._query_count, self._column_count = self._queries.shape
        self._query_cost_ns = backend.estimate_query_cost(params.k)
        self._thread_count = min(get_thread_count(n_jobs), self._count_parallel_tasks(self._query_count) + 1)
        self.requests: list[kernels.KernelRequest] = []

    @preserve_subnormals
    def fill_result(self, result: RectangularResult) -> None:
        """Write each query's k neighbors to its row of `result`."""

        def search_in_place(window: QueryWindow, chunk: QueryChunk) -> None:
            start = 0 if window.request.is_self_query else window.start
            distances = result.distances[start:]
            row_ids = result.row_ids[start:]
            writer = kernels.RectangularWriter(distances, row_ids, is_indexed_by_query=True)
            self._write_neighbors(window, chunk, writer)

        def copy_chunk(selection: QuerySelection, chunk_result: SearchResult) -> None:
            result.distances[selection] = chunk_result.distances
            result.row_ids[selection] = chunk_result.row_ids

        if self._should_parallelize_over_rows():
            self.stream_results(copy_chunk)
        else:
            self._run_chunks(search_in_place)
        for query_indices, representatives in self.skipped_queries:
            result.distances[query_indices] = result.distances[representatives]
            result.row_ids[query_indices] = result.row_ids[representatives]
            self._report_progress(len(query_indices))

    @preserve_subnormals
    def stream_results(self, chunk_callback: ChunkCallback) -> None:
        """Pass each chunk's result to `chunk_callback`, on the thread that computed it."""
        if self._should_parallelize_over_rows():
            for window in self._iterate_windows():
                result = self._search_stripes(window)
                chunk_callback(self._get_selection(window, 0, result.query_count), result)
                self._report_progress(result.query_count)
            return

        # The size of a ragged result is unknown in advance, so the step adapts to the sizes seen so far.
        neighbor_count = self._params.fixed_neighbor_count
        is_size_unknown = neighbor_count is None and self._options.max_count is None
        step = INITIAL_RAGGED_STEP if is_size_unknown else self._get_max_step()

        def search_in_steps(window: QueryWindow, chunk: QueryChunk) -> None:
            nonlocal step
            start = chunk.start
            while start < chunk.stop:
                if window.request.is_cancelled:
                    raise InterruptedError("the search was cancelled")
                stop = min(start + step, chunk.stop)
                result = self._search_chunk(window, QueryChunk(start, stop), neighbor_count)
                if is_size_unknown:
                    target_step = TARGET_RAGGED_NEIGHBORS * (stop - start) // (len(result.row_ids) + 1)
                    step = max(min(target_step, MAX_RAGGED_STEP_GROWTH * step, self._query_count), 1)
                chunk_callback(self._get_selection(window, start, stop), result)
                start = stop

        self._run_chunks(search_in_steps)

    def add_stats(self, stats: SearchStats) -> None:
        for request in self.requests:
            stats.add_request(request)

    def _search_chunk(self, window: QueryWindow, chunk: QueryChunk, neighbor_count: int | None) -> SearchResult:
        write_neighbors = partial(self._write_neighbors, window, chunk)
        return collect_result(write_neighbors, chunk.stop - chunk.start, neighbor_count)

    def _write_neighbors(self, window: QueryWindow, chunk: QueryChunk, writer: kernels.ResultWriter) -> None:
        if window.query_order is None or self._backend.supports_query_order:
            self._backend.search_chunk(window, chunk, writer)
            return
        indices = window.query_order[chunk.start : chunk.stop]
        # Prepending -2 makes the first index start a run, even if it is 0.
        run_offsets = [*np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist(), len(indices)]
        for run_start, run_stop in pairwise(run_offsets):  # each run of consecutive queries
            run = chunk._replace(start=int(indices[run_start]), stop=int(indices[run_stop - 1]) + 1)
            self._backend.search_chunk(window, run, writer)

    def _get_max_step(self) -> int:
        max_count = self._options.max_count
        return self._query_count if max_count is None else max(MAX_STEP_NEIGHBORS // max_count, 1)

    def _should_parallelize_over_rows(self) -> bool:
        """With few queries, each thread searches one stripe of the rows for all of them, and so reads only that."""
        return (
            self._thread_count > 1
            and self._backend.max_stripe_count > 1
            and self._query_count < MIN_QUERIES_PER_THREAD * self._thread_count
            and self._query_count <= min(self._get_max_chunk_size(), self._get_max_step())
        )

    def _search_stripes(self, window: QueryWindow) -> SearchResult:
        stripe_count = min(self._thread_count, self._backend.max_stripe_count)
        results: list[SearchResult] = []

        def search_stripe(row_stripe: int) -> None:
            chunk = QueryChunk(0, window.search_count, row_stripe, stripe_count)
            results.append(self._search_chunk(window, chunk, None))  # a stripe may have fewer than k rows

        run_tasks(search_stripe, stripe_count, self._thread_count, cancel=window.request.cancel)
        return merge_results(results, self._params)

    def _run_chunks(self, task: _ChunkTask) -> None:
        if self._should_use_private_windows():
            self._run_private_windows(task)
            return
        for window in self._iterate_windows():
            self._dispatch_chunks(window, task, self._thread_count)

    def _should_use_private_windows(self) -> bool:
        """A thread that sorts its own window keeps the queries and results in its cache, and waits for no other."""
        min_size = self._backend.min_window_size
        return (
            min_size > 0
            and not self._is_self_query
            and MIN_PRIVATE_WINDOWS_PER_THREAD * self._thread_count * min_size <= self._query_count
            and MAX_PRIVATE_WINDOW_SIZE * min_size <= self._get_max_window_size(1)
        )

    def _run_private_windows(self, task: _ChunkTask) -> None:
        target_size = TARGET_PRIVATE_WINDOW_SIZE * self._backend.min_window_size
        windows_per_thread = self._query_count // (target_size * self._thread_count)
        window_count = max(windows_per_thread, MIN_PRIVATE_WINDOWS_PER_THREAD) * self._thread_count
        is_cancelled = False

        def run_window(window_index: int) -> None:
            start = self._query_count * window_index // window_count
            stop = self._query_count * (window_index + 1) // window_count
            window = self._create_window(start, stop, 1)
            if not is_cancelled:  # `cancel_windows` may have run before the request was registered
                self._dispatch_chunks(window, task, 1)

        def cancel_windows() -> None:
            nonlocal is_cancelled
            is_cancelled = True
            for request in self.requests:
                request.cancel()

        run_tasks(run_window, window_count, self._thread_count, cancel=cancel_windows)

    def _dispatch_chunks(self, window: QueryWindow, task: _ChunkTask, thread_count: int) -> None:
        query_count = window.search_count
        # Several chunks for each thread balance the load, provided that they stay large enough to be efficient.
        preferred_count = min(
            MAX_CHUNKS_PER_THREAD if thread_count > 1 else 1,
            self._count_parallel_tasks(query_count) // thread_count,
            ceil_div(query_count, self._backend.group_size * thread_count),
        )
        required_count = ceil_div(query_count, self._get_max_chunk_size() * thread_count)
        chunk_count = min(max(preferred_count, required_count) * thread_count, query_count)

        def run_chunk(chunk_index: int) -> None:
            start = query_count * chunk_index // chunk_count
            stop = query_count * (chunk_index + 1) // chunk_count
            task(window, QueryChunk(start, stop))
            self._report_progress(stop - start)

        run_tasks(run_chunk, chunk_count, thread_count, cancel=window.request.cancel)

    def _count_parallel_tasks(self, query_count: int) -> int:
        """Return how many tasks of `MIN_PARALLEL_COST_NS` the queries amount to."""
        return int(query_count * self._query_cost_ns / MIN_PARALLEL_COST_NS)

    def _get_max_chunk_size(self) -> int:
        k = self._params.k or ASSUMED_RADIUS_NEIGHBORS
        column_bytes = WORKING_BYTES_PER_COLUMN * min(self._column_count, MAX_WORKING_COLUMNS)
        query_bytes = WORKING_BYTES_PER_QUERY + WORKING_BYTES_PER_NEIGHBOR * k + column_bytes
        memory_limit = MAX_CHUNK_BYTES // query_bytes
        # The backend holds one group at a time, so the memory limit matters only if a whole group exceeds it.
        if memory_limit < self._backend.group_size:
            return max(memory_limit, 1)
        return max(MAX_CHUNK_NEIGHBORS // k, self._backend.group_size)

    def _get_max_window_size(self, thread_count: int) -> int:
        query_bytes = WINDOW_BYTES_PER_QUERY
        sample = self._queries[:2]
        if self._backend.convert_queries(sample) is not sample:
            query_bytes += self._column_count * np.dtype(np.float64).itemsize
        return max(thread_count * WINDOW_BYTES_PER_THREAD // query_bytes, 1)

    def _iterate_windows(self) -> Iterator[QueryWindow]:
        if self._is_self_query:
            yield self._create_self_query_window()
            return
        window_size = self._get_max_window_size(self._thread_count)
        for start in range(0, self._query_count, window_size):
            yield self._create_window(start, min(start + window_size, self._query_count), self._thread_count)

    def _create_self_query_window(self) -> QueryWindow:
        """The stored rows need no conversion, and are already sorted by partition."""
        params = self._params
        row_ids = self._backend.stored_row_ids
        radius = params.radius[row_ids] if isinstance(params.radius, np.ndarray) else params.radius
        request = self._create_request(radius, row_ids, slice(None))
        assignment = None
        is_assignment_used = params.k is not None or self._backend.uses_partitions_without_k
        if is_assignment_used and self._backend.uses_assigned_partitions:
            assignment = self._backend.assign_queries(self._queries, self._thread_count)
        partitions = None if assignment is None else assignment.partitions
        is_selected = self._options.is_selected
        query_order = None if is_selected is None else np.flatnonzero(is_selected[row_ids]).astype(np.int32)
        return QueryWindow(request, self._queries, 0, query_order, partitions)

    def _create_window(self, start: int, stop: int, thread_count: int) -> QueryWindow:
        params = self._params
        is_whole_batch = stop - start == self._query_count  # slicing a sparse matrix would copy it
        queries = self._backend.convert_queries(self._queries if is_whole_batch else self._queries[start:stop])
        radius = params.radius[start:stop] if isinstance(params.radius, np.ndarray) else params.radius
        row_ids, root_partitions = self._options.query_row_ids, self._options.root_partitions
        batch_range = slice(start, stop)
        request = self._create_request(radius, None if row_ids is None else row_ids[batch_range], batch_range)
        selected = self._select_queries(queries, start, stop, thread_count)
        assignment = None
        if root_partitions is not None:
            assignment = self._backend.assign_queries(queries, thread_count, root_partitions[batch_range])
        elif self._should_assign_queries(request, stop - start, selected, thread_count):
            assignment = self._backend.assign_queries(queries, thread_count)
        if assignment is None:
            return QueryWindow(request, queries, start, selected)
        if selected is None:
            query_order = sort_by_key(assignment.partitions, assignment.partition_count, thread_count).order
        else:
            query_order = selected[
                sort_by_key(assignment.partitions[selected], assignment.partition_count, thread_count).order
            ]
        return QueryWindow(request, queries, start, query_order, assignment.partitions)

    def _should_assign_queries(
        self, request: kernels.KernelRequest, query_count: int, selected: Int32Array | None, thread_count: int
    ) -> bool:
        search_count = query_count if selected is None else len(selected)
        if MAX_SKIPPED_PER_SORTED_QUERY * search_count < query_count:
            return False
        return self._backend.uses_partitions(request, search_count // (MAX_CHUNKS_PER_THREAD * thread_count))

    def _create_request(
        self, radius: float | Float64Array | None, query_row_ids: Int32Array | None, batch_range: slice
    ) -> kernels.KernelRequest:
        params, options = self._params, self._options
        request = kernels.KernelRequest(params.k, radius, params.include_ties, query_row_ids, options.max_count)
        params.limit_listed_rows(request)
        if params.row_filter is not None:
            params.row_filter.apply_to_request(request, batch_range)
        if not options.is_sorted:
            request.skip_sort(None if options.interior_counts is None else options.interior_counts[batch_range])
        self.requests.append(request)
        return request

    def _select_queries(self, queries: Matrix, start: int, stop: int, thread_count: int) -> Int32Array | None:
        """Return the ascending indices, in their window, of the queries to search. None means all."""
        params, options = self._params, self._options
        if options.is_selected is not None:
            return np.flatnonzero(options.is_selected[start:stop]).astype(np.int32)
        has_query_keys = params.row_filter is not None and params.row_filter.query_keys is not None
        if has_query_keys or isinstance(params.radius, np.ndarray):  # identical queries can have different results
            return None
        if not options.merges_identical or stop - start < MIN_MERGED_WINDOW_SIZE:
            return None
        representatives = self._backend.find_identical_queries(queries, params.k, thread_count)
        if representatives is None:
            return None
        is_skipped = representatives != np.arange(stop - start)
        skipped = np.flatnonzero(is_skipped)
        if len(skipped) == 0:
            return None
        self.skipped_queries.append(SkippedQueries(skipped + start, representatives[skipped].astype(np.int64) + start))
        return np.flatnonzero(~is_skipped).astype(np.int32)

    def _get_selection(self, window: QueryWindow, start: int, stop: int) -> QuerySelection:
        if self._is_self_query:
            positions = slice(start, stop) if window.query_order is None else window.query_order[start:stop]
            return self._backend.stored_row_ids[positions].astype(np.int64)
        selection: QuerySelection = slice(window.start + start, window.start + stop)
        if window.query_order is not None:
            selection = np.add(window.query_order[start:stop], window.start, dtype=np.int64)
        row_ids = self._options.query_row_ids
        return selection if row_ids is None else row_ids[selection].astype(np.int64)

    def _report_progress(self, query_count: int) -> None:
        if self._progress is not None:
            self._progress(query_count)
